// Attention in which one matrix is both the keys and the values of all heads, so it is read once.
//
// A block takes 16 heads of one row, over a part of the positions, 16 at a time. Each of its warps
// owns a slice of the width: it adds that slice's share to the scores, and mixes that slice.
#define TILE 16
#define WARPS 8
#define STEPS (WIDTH / WARPS / 16)
// The padding puts the rows of a tile in different banks.
#define PITCH (WIDTH + 8)

// queries, out: [heads, rows, WIDTH]. memory: [rows, length, WIDTH].
// With several parts, results go to `parts`, [rows, heads, parts, WIDTH], and `log_sums` instead.
extern "C" __global__ void __launch_bounds__(256, 2 - (WIDTH > 768))
memory_attention(const half_t *queries, const half_t *memory, const bool *is_live, half_t *out,
                 float *parts, float *log_sums, number heads, number length, number tiles_each) {
  extern __shared__ __align__(16) half_t tiles[];
  __shared__ float shares[WARPS][16][TILE], factors[16];
  __shared__ __align__(16) half_t weights[16][TILE + 8];
  const int thread = threadIdx.x, lane = thread % 32, slice = thread / 32 * STEPS * 16;
  const number row = blockIdx.y, rows = gridDim.y, first_head = blockIdx.z * 16;
  const int first = blockIdx.x * tiles_each, count = min(tiles_each, (length + TILE - 1) / TILE - first);
  // Where this thread's values lie in a tensor core's matrices.
  const int upper = lane / 4, pair = lane % 4 * 2;
  await_inputs();
  const int steps = is_live[row] ? count : 0;

  const unsigned base = (unsigned)__cvta_generic_to_shared(tiles);
  auto fetch = [&](int tile) {
    if (tile < steps) {
      UNROLL for (int piece = thread; piece < TILE * WIDTH / 8; piece += 256) {
        int line = piece / (WIDTH / 8), at = piece % (WIDTH / 8) * 8;
        const half_t *from = memory + (row * length + min((first + tile) * TILE + line, (int)length - 1)) * WIDTH + at;
        unsigned to = base + 2 * ((tile % STAGES * TILE + line) * PITCH + at);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
      }
    }
    asm volatile("cp.async.commit_group;");
  };
  UNROLL for (int tile = 0; tile < STAGES - 1; tile++) fetch(tile);

  unsigned query[STEPS][4];
  UNROLL for (int step = 0; step < STEPS; step++) UNROLL for (int i = 0; i < 4; i++) {
    number head = first_head + upper + i % 2 * 8;
    const half_t *from = queries + (head * rows + row) * WIDTH + slice + step * 16 + i / 2 * 8 + pair;
    query[step][i] = head < heads ? *(const unsigned *)from : 0;
  }

  float mixed[STEPS * 2][4] = {}, peak = MINUS_INFINITY, sum = 0;
  const int own_head = thread / TILE, own_line = thread % TILE;
  for (int tile = 0; tile < steps; tile++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    fetch(tile + STAGES - 1);
    const unsigned address = base + 2 * ((tile % STAGES * TILE + lane % 16) * PITCH + slice + lane / 16 * 8);
    unsigned block[4];

    float scores[2][4] = {};
    UNROLL for (int step = 0; step < STEPS; step++) {
      LOAD_MATRICES("", block, address + step * 32);
      multiply_add(scores[0], query[step], block[0], block[2]);
      multiply_add(scores[1], query[step], block[1], block[3]);
    }
    UNROLL for (int side = 0; side < 2; side++) UNROLL for (int i = 0; i < 4; i++)
      shares[thread / 32][upper + i / 2 * 8][side * 8 + pair + i % 2] = scores[side][i];
    __syncthreads();

    float score = (first + tile) * TILE + own_line < length ? 0 : MINUS_INFINITY;
    UNROLL for (int warp = 0; warp < WARPS; warp++) score += shares[warp][own_head][own_line];
    float higher = fmaxf(peak, lane_max<TILE>(score)), kept = __expf(peak - higher), weight = __expf(score - higher);
    sum = sum * kept + weight;
    peak = higher;
    weights[own_head][own_line] = (half_t)pack(weight, 0);
    if (own_line == 0) factors[own_head] = kept;
    __syncthreads();

    unsigned mix[4];
    UNROLL for (int i = 0; i < 4; i++) mix[i] = *(const unsigned *)&weights[upper + i % 2 * 8][i / 2 * 8 + pair];
    const float keeps[2] = {factors[upper], factors[upper + 8]};
    UNROLL for (int step = 0; step < STEPS; step++) {
      LOAD_MATRICES(".trans", block, address + step * 32);
      UNROLL for (int side = 0; side < 2; side++) {
        UNROLL for (int i = 0; i < 4; i++) mixed[step * 2 + side][i] *= keeps[i / 2];
        multiply_add(mixed[step * 2 + side], mix, block[side * 2], block[side * 2 + 1]);
      }
    }
  }

  sum = steps ? lane_sum<TILE>(sum) : 1;
  __syncthreads();
  if (own_line == 0) {
    factors[own_head] = 1 / sum;
    if (parts && first_head + own_head < heads)
      log_sums[(row * heads + first_head + own_head) * gridDim.x + blockIdx.x] = steps ? peak + __logf(sum) : 0;
  }
  __syncthreads();
  UNROLL for (int lower = 0; lower < 2; lower++) {
    number head = first_head + upper + lower * 8;
    if (head >= heads) continue;
    float factor = factors[upper + lower * 8];
    UNROLL for (int piece = 0; piece < STEPS * 2; piece++) {
      float low = mixed[piece][lower * 2] * factor, high = mixed[piece][lower * 2 + 1] * factor;
      int at = slice + piece * 8 + pair;
      if (parts) *(float2 *)(parts + ((row * heads + head) * gridDim.x + blockIdx.x) * WIDTH + at) = make_float2(low, high);
      else *(unsigned *)(out + (head * rows + row) * WIDTH + at) = pack(low, high);
    }
  }
}

// A warp joins 64 columns of one head's parts, of which there are 32 at most.
extern "C" __global__ void join_parts(const float *parts, const float *log_sums, half_t *out, number count) {
  const number head = blockIdx.y, row = blockIdx.z, first = (row * gridDim.y + head) * count;
  const int lane = threadIdx.x, at = blockIdx.x * 64 + lane * 2;
  await_inputs();
  float2 values[32];
  UNROLL for (int part = 0; part < 32; part++)
    values[part] = part < count ? *(const float2 *)(parts + (first + part) * WIDTH + at) : make_float2(0, 0);
  float weight = lane < count ? log_sums[first + lane] : MINUS_INFINITY, low = 0, high = 0;
  weight = __expf(weight - lane_max<32>(weight));
  weight /= lane_sum<32>(weight);
  UNROLL for (int part = 0; part < 32; part++) {
    float share = __shfl_sync(~0u, weight, part);
    low += share * values[part].x;
    high += share * values[part].y;
  }
  *(unsigned *)(out + (head * gridDim.z + row) * WIDTH + at) = pack(low, high);
}
