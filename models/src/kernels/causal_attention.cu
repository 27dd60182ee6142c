// Causal attention from a cache, in which GROUP query heads share each key head.
#define GROUP (HEADS / KEY_HEADS)
// Tiles of 16 keys that a warp has in flight.
#define TILES (128 / PITCH)

extern "C" __global__ void rotate_and_store(const half_t *projected, half_t *queries, half_t *cache, const number *bases,
                                            const number *positions, const float *turns, number ring, number tokens) {
  constexpr int PAIRS = QUERY_WIDTH / 2 + KEY_WIDTH;
  const number pair = (number)blockIdx.x * blockDim.x + threadIdx.x;
  await_inputs();
  if (pair >= tokens * PAIRS) return;
  const float2 values = unpack(((const unsigned *)projected)[pair]);
  destination(queries, cache, bases, positions, turns, ring, pair / PAIRS, pair % PAIRS * 2).take(values.x, values.y);
}

// A block is one key head of one token, whose query heads are the rows of the tensor cores' products.
// Those take their values in any order that both sides share, so all loads are 16 bytes wide.
extern "C" __global__ void __launch_bounds__(256)
causal_attention(const half_t *queries, const half_t *cache, const number *bases, const number *positions, half_t *out,
                 number ring) {
  // For each warp and head: its mixed values, its peak and its sum.
  extern __shared__ float shares[][GROUP][PITCH + 2];
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const number token = blockIdx.x, base = bases[token], heads_at = token * QUERY_WIDTH + blockIdx.y * GROUP * PITCH;
  const int last = positions[token], first = WINDOW ? max(0, last - WINDOW + 1) : 0;
  auto entry = [&](int position) { return cache + entry_at(base, min(position, last), ring) + blockIdx.y * PITCH; };
  await_inputs();

  uint4 query[PITCH / 32] = {};
  UNROLL for (int chunk = 0; chunk < PITCH / 32; chunk++)
    if (line < GROUP) query[chunk] = *(const uint4 *)(queries + heads_at + line * PITCH + chunk * 32 + quarter * 8);
  const float scale = 1.44269504f * rsqrtf(HEAD_WIDTH);
  float mixed[PITCH / 8][4] = {}, peak = MINUS_INFINITY, sum = 0;
  for (int start = first + warp * 16 * TILES; start <= last; start += warps * 16 * TILES) {
    uint4 keys[2 * TILES][PITCH / 32], values[TILES][4][PITCH / 64];
    UNROLL for (int eight = 0; eight < 2 * TILES; eight++) UNROLL for (int chunk = 0; chunk < PITCH / 32; chunk++)
      keys[eight][chunk] = *(const uint4 *)(entry(start + eight * 8 + line) + chunk * 32 + quarter * 8);
    UNROLL for (int tile = 0; tile < TILES; tile++) UNROLL for (int j = 0; j < 4; j++) UNROLL for (int side = 0; side < PITCH / 64; side++)
      values[tile][j][side] = *(const uint4 *)(entry(start + tile * 16 + j / 2 * 8 + quarter * 2 + j % 2) + KEY_WIDTH + side * 64 + line * 8);

    float scores[2 * TILES][4] = {}, higher = peak;
    UNROLL for (int eight = 0; eight < 2 * TILES; eight++) {
      UNROLL for (int chunk = 0; chunk < PITCH / 32; chunk++) multiply_chunk(scores[eight], query[chunk], {}, keys[eight][chunk]);
      UNROLL for (int j = 0; j < 2; j++) {
        scores[eight][j] = start + eight * 8 + quarter * 2 + j <= last ? scores[eight][j] * scale : MINUS_INFINITY;
        higher = fmaxf(higher, scores[eight][j]);
      }
    }
    higher = lane_max<4>(higher);
    const float kept = power_of_two(peak - higher);
    peak = higher;
    sum *= kept;
    UNROLL for (int piece = 0; piece < PITCH / 8; piece++) mixed[piece][0] *= kept, mixed[piece][1] *= kept;
    UNROLL for (int tile = 0; tile < TILES; tile++) {
      unsigned weights[4] = {};
      UNROLL for (int eight = 0; eight < 2; eight++) {
        const float low = power_of_two(scores[tile * 2 + eight][0] - peak), high = power_of_two(scores[tile * 2 + eight][1] - peak);
        sum += low + high;
        weights[eight * 2] = pack(low, high);
      }
      UNROLL for (int side = 0; side < PITCH / 64; side++) EACH {
        auto word = [&](int j) { return ((const unsigned *)&values[tile][j][side])[i / 2]; };
        const unsigned halves = i % 2 ? 0x7632 : 0x5410;
        multiply_add(mixed[side * 8 + i], weights, __byte_perm(word(0), word(1), halves), __byte_perm(word(2), word(3), halves));
      }
    }
  }

  sum = lane_sum<4>(sum);
  if (line < GROUP) {
    float *own = shares[warp][line];
    UNROLL for (int side = 0; side < PITCH / 64; side++) EACH UNROLL for (int j = 0; j < 2; j++)
      own[side * 64 + quarter * 16 + j * 8 + i] = mixed[side * 8 + i][j];
    own[PITCH] = peak, own[PITCH + 1] = sum;
  }
  __syncthreads();
  const int busy = min(warps, (last - first) / (16 * TILES) + 1);
  for (int at = threadIdx.x * 2; at < GROUP * PITCH; at += blockDim.x * 2) {
    float highest = MINUS_INFINITY, total = 0, low = 0, high = 0;
    EACH if (i < busy) highest = fmaxf(highest, shares[i][at / PITCH][PITCH]);
    EACH if (i < busy) {
      const float *other = shares[i][at / PITCH], weight = power_of_two(other[PITCH] - highest);
      total += weight * other[PITCH + 1];
      low += weight * other[at % PITCH];
      high += weight * other[at % PITCH + 1];
    }
    *(unsigned *)(out + heads_at + at) = pack(__fdividef(low, total), __fdividef(high, total));
  }
}
