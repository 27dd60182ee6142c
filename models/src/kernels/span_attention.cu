// Attention of spans of queries over their own few keys, with heads PITCH wide.
//
// A key's value lies WIDTH after it. `distances`, if not null, has a logit for each head and each
// distance from a query to a key, from -REACH to REACH.
#define WIDTH (HEADS * PITCH)
#define QUERIES 64
#define THREADS 128
#define KEYS 32
#define PIECES (PITCH / 8)
// The bytes from one line to the next, with which neither way of reading them meets a bank twice.
#define KEY_LINE ((PITCH * 2 + 63) / 128 * 128 + 64)
#define VALUE_LINE (PITCH * 2 + 16)
#define STAGE (KEYS * (KEY_LINE + VALUE_LINE))

struct Span {
  // `key_bytes` counts from `keys`, which is null if spans have their keys in tensors of their own.
  number first_query, queries, key_bytes, keys;
  // Added to the last key's logit.
  double last_logit;
};

// A block takes 64 queries of one head.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
span_attention(const half_t *queries, const char *keys, const Span *spans, const float *distances, half_t *out,
               number query_pitch, number key_pitch, number key_offset) {
  __shared__ __align__(128) char memory[2 * STAGE];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, line = lane / 4, quarter = lane % 4;
  const int head = blockIdx.x, first = blockIdx.y * QUERIES + warp * 16;
  const unsigned tiles = (unsigned)__cvta_generic_to_shared(memory);
  await_inputs();
  const Span span = spans[blockIdx.z];
  const int length = span.queries, total = span.keys, count = (total + KEYS - 1) / KEYS;
  if (blockIdx.y * QUERIES >= length) return;

  const half_t *own = (const half_t *)((number)keys + span.key_bytes) + key_offset + head * PITCH;
  auto fetch = [&](int tile) {
    if (tile < count) UNROLL for (int turn = 0; turn < KEYS * PIECES / THREADS; turn++) {
      const int piece = turn * THREADS + threadIdx.x, row = piece / PIECES, at = piece % PIECES * 8, key = tile * KEYS + row;
      const half_t *from = own + min(key, total - 1) * key_pitch + at;
      const unsigned to = tiles + tile % 2 * STAGE + at * 2;
      copy_async(to + row * KEY_LINE, from, key < total);
      copy_async(to + KEYS * KEY_LINE + row * VALUE_LINE, from + WIDTH, key < total);
    }
    commit_copies();
  };
  fetch(0);
  fetch(1);
  uint4 query[2][PITCH / 32];
  UNROLL for (int lower = 0; lower < 2; lower++) {
    const half_t *row = queries + (span.first_query + min(first + lower * 8 + line, length - 1)) * query_pitch + head * PITCH;
    UNROLL for (int chunk = 0; chunk < PITCH / 32; chunk++) query[lower][chunk] = *(const uint4 *)(row + chunk * 32 + quarter * 8);
  }

  const float last_logit = span.last_logit;
  float mixed[PIECES][4] = {}, peak[2] = {MINUS_INFINITY, MINUS_INFINITY}, sum[2] = {};
  for (int tile = 0; tile < count; tile++) {
    await_copies<1>();
    if (first < length) {
      const int stage = tile % 2 * STAGE;
      float scores[KEYS / 8][4] = {};
      UNROLL for (int chunk = 0; chunk < PITCH / 32; chunk++) UNROLL for (int group = 0; group < KEYS / 8; group++)
        multiply_chunk(scores[group], query[0][chunk], query[1][chunk],
                       *(const uint4 *)(memory + stage + (group * 8 + line) * KEY_LINE + chunk * 64 + quarter * 16));
      UNROLL for (int lower = 0; lower < 2; lower++) {
#define EACH_SCORE UNROLL for (int group = 0; group < KEYS / 8; group++) UNROLL for (int j = lower * 2; j < lower * 2 + 2; j++)
        float higher = peak[lower];
        EACH_SCORE {
          const int key = tile * KEYS + group * 8 + quarter * 2 + j % 2, from = min(first + lower * 8 + line, length - 1);
          float logit = scores[group][j] * __int_as_float(SCALE_BITS) + (key == total - 1 ? last_logit : 0);
          if (REACH && key < total) logit += distances[head * (2 * REACH + 1) + REACH + key - from];
          higher = fmaxf(higher, scores[group][j] = key < total ? logit * 1.44269504f : MINUS_INFINITY);
        }
        higher = lane_max<4>(higher);
        const float kept = power_of_two(peak[lower] - higher);
        peak[lower] = higher, sum[lower] *= kept;
        EACH_SCORE sum[lower] += scores[group][j] = power_of_two(scores[group][j] - higher);
        UNROLL for (int piece = 0; piece < PIECES; piece++) mixed[piece][lower * 2] *= kept, mixed[piece][lower * 2 + 1] *= kept;
      }
      UNROLL for (int step = 0; step < KEYS / 16; step++) {
        unsigned weights[4], values[4];
        UNROLL for (int i = 0; i < 4; i++) weights[i] = pack(scores[step * 2 + i / 2][i % 2 * 2], scores[step * 2 + i / 2][i % 2 * 2 + 1]);
        UNROLL for (int piece = 0; piece < PIECES; piece += 2) {
          LOAD_MATRICES(".trans", values, tiles + stage + KEYS * KEY_LINE + (step * 16 + lane % 16) * VALUE_LINE + (piece + lane / 16) * 16);
          multiply_add(mixed[piece], weights, values[0], values[1]);
          multiply_add(mixed[piece + 1], weights, values[2], values[3]);
        }
      }
    }
    __syncthreads();
    fetch(tile + 2);
  }
  if (first >= length) return;

  // Through shared memory, so that whole lines are written.
  char *lines = memory + warp * 16 * VALUE_LINE;
  UNROLL for (int lower = 0; lower < 2; lower++) {
    const float factor = __fdividef(1, lane_sum<4>(sum[lower]));
    UNROLL for (int piece = 0; piece < PIECES; piece++)
      *(unsigned *)(lines + (lower * 8 + line) * VALUE_LINE + piece * 16 + quarter * 4) =
          pack(mixed[piece][lower * 2] * factor, mixed[piece][lower * 2 + 1] * factor);
  }
  __syncwarp();
  UNROLL for (int turn = 0; turn < PIECES / 2; turn++) {
    const int row = (turn * 32 + lane) / PIECES, at = (turn * 32 + lane) % PIECES * 8;
    if (first + row < length)
      *(uint4 *)(out + (span.first_query + first + row) * WIDTH + head * PITCH + at) = *(const uint4 *)(lines + row * VALUE_LINE + at * 2);
  }
}
