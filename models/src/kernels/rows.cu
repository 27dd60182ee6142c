// Kernels in which a warp holds a whole row of WIDTH values.
#define PIECES ((WIDTH + 255) / 256)
#define WARPS 4
#define FOR_PIECES \
  UNROLL for (int piece = 0, at = threadIdx.x % 32 * 8; piece < PIECES; piece++, at += 256) if (at < WIDTH)

__device__ inline void normalize(Eight (&row)[PIECES], const half_t *scale, const half_t *shift) {
  float sum = 0, squares = 0;
  FOR_PIECES UNROLL for (int i = 0; i < 8; i++) sum += row[piece].at[i];
  float mean = lane_sum<32>(sum) / WIDTH;
  FOR_PIECES {
    UNROLL for (int i = 0; i < 8; i++) row[piece].at[i] -= mean;
    squares += dot(row[piece], row[piece]);
  }
  float factor = rsqrtf(lane_sum<32>(squares) / WIDTH + 1e-5f);
  FOR_PIECES {
    Eight times = load(scale + at), plus = load(shift + at);
    UNROLL for (int i = 0; i < 8; i++) row[piece].at[i] = row[piece].at[i] * factor * times.at[i] + plus.at[i];
  }
}

// total += addend, if there is one, and out = layer_norm(total).
extern "C" __global__ void add_layer_norm(half_t *total, const half_t *addend, const half_t *scale,
                                          const half_t *shift, half_t *out, number rows) {
  number index = blockIdx.x * WARPS + threadIdx.x / 32, start = index * WIDTH;
  if (index >= rows) return;
  Eight row[PIECES];
  FOR_PIECES row[piece] = load(total + start + at);
  if (addend) {
    FOR_PIECES {
      Eight more = load(addend + start + at);
      UNROLL for (int i = 0; i < 8; i++) row[piece].at[i] += more.at[i];
    }
    FOR_PIECES store(total + start + at, row[piece]);
  }
  normalize(row, scale, shift);
  FOR_PIECES store(out + start + at, row[piece]);
}

// A linear layer for a few rows, one warp for each output. With NORMALIZES its input goes through a
// layer norm first, and without, its result is added to `out`.
extern "C" __global__ void thin_linear(const half_t *input, const half_t *scale, const half_t *shift,
                                       const half_t *weight, const half_t *bias, half_t *out,
                                       number rows, number outputs, number applies_gelu) {
  number column = blockIdx.x * WARPS + threadIdx.x / 32;
  if (column >= outputs) return;
  uint4 weights[PIECES];
  FOR_PIECES weights[piece] = *(const uint4 *)(weight + column * WIDTH + at);
  float offset = unpack(bias[column]).x;
  for (int index = 0; index < rows; index++) {
    half_t *result = out + index * outputs + column;
    float sum = 0;
#if NORMALIZES
    float before = 0;
    Eight row[PIECES];
    FOR_PIECES row[piece] = load(input + index * WIDTH + at);
    normalize(row, scale, shift);
    FOR_PIECES sum += dot(row[piece], widen(weights[piece]));
#else
    float before = unpack(*result).x;
    FOR_PIECES sum += dot(load(input + index * WIDTH + at), widen(weights[piece]));
#endif
    sum = lane_sum<32>(sum) + offset;
    if (applies_gelu) sum *= 0.5f + 0.5f * erff(sum * 0.70710678f);
    if (threadIdx.x % 32 == 0) *result = (half_t)pack(before + sum, 0);
  }
}
