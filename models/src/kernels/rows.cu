// Kernels in which a warp holds a whole row of WIDTH values. Those for many rows start with the
// last, which the layer before has left in the cache.
#define PIECES ((WIDTH + 255) / 256)
#define WARPS 4
#define FOR_PIECES \
  UNROLL for (int piece = 0, at = threadIdx.x % 32 * 8; piece < PIECES; piece++, at += 256) if (at < WIDTH)

struct RawRow {
  uint4 pieces[PIECES];
  __device__ RawRow(const half_t *from) { FOR_PIECES pieces[piece] = *(const uint4 *)(from + at); }
  __device__ Eight operator[](int piece) const { return widen(pieces[piece]); }
};

__device__ inline void normalize(Eight (&row)[PIECES], const RawRow &scale, const RawRow &shift) {
  float sum = 0, squares = 0;
  FOR_PIECES UNROLL for (int i = 0; i < 8; i++) sum += row[piece].at[i];
  float mean = lane_sum<32>(sum) / WIDTH;
  FOR_PIECES {
    UNROLL for (int i = 0; i < 8; i++) row[piece].at[i] -= mean;
    squares += dot(row[piece], row[piece]);
  }
  float factor = rsqrtf(lane_sum<32>(squares) / WIDTH + 1e-5f);
  FOR_PIECES {
    Eight times = scale[piece], plus = shift[piece];
    UNROLL for (int i = 0; i < 8; i++) row[piece].at[i] = row[piece].at[i] * factor * times.at[i] + plus.at[i];
  }
}

// total += addend, if there is one, and out = layer_norm(total).
extern "C" __global__ void add_layer_norm(half_t *total, const half_t *addend, const half_t *scale,
                                          const half_t *shift, half_t *out, number rows) {
  number index = rows - 1 - (blockIdx.x * WARPS + threadIdx.x / 32), start = index * WIDTH;
  await_inputs();
  if (index < 0) return;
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

extern "C" __global__ void apply_gelu(half_t *values, number rows) {
  number index = rows - 1 - (blockIdx.x * WARPS + threadIdx.x / 32);
  await_inputs();
  if (index < 0) return;
  RawRow row(values + index * WIDTH);
  FOR_PIECES {
    Eight result = row[piece];
    UNROLL for (int i = 0; i < 8; i++) result.at[i] = gelu(result.at[i]);
    store(values + index * WIDTH + at, result);
  }
}

// A linear layer for a few rows, one warp for each output. With NORMALIZES its input goes through a
// layer norm first. Each `group` of outputs has its own rows of input.
extern "C" __global__ void thin_linear(const half_t *input, const half_t *scale, const half_t *shift,
                                       const half_t *weight, const half_t *bias, half_t *out, number rows,
                                       number outputs, number group, number applies_gelu, number adds) {
  int column = min(blockIdx.x * WARPS + threadIdx.x / 32, (unsigned)outputs - 1);
  bool writes = threadIdx.x % 32 == 0 && column == blockIdx.x * WARPS + threadIdx.x / 32;
  RawRow weights(weight + (number)column * WIDTH);
  unsigned offset = bias ? bias[column] : 0;
#if NORMALIZES
  RawRow times(scale), plus(shift);
#endif
  input += column / (int)group * rows * WIDTH;
  await_inputs();
  for (int index = 0; index < rows; index++) {
    half_t *result = out + index * outputs + column;
    unsigned before = adds ? *result : 0;
    float sum = 0;
#if NORMALIZES
    Eight row[PIECES];
    FOR_PIECES row[piece] = load(input + index * WIDTH + at);
    normalize(row, times, plus);
    FOR_PIECES sum += dot(row[piece], weights[piece]);
#else
    RawRow row(input + index * WIDTH);
    FOR_PIECES sum += dot(row[piece], weights[piece]);
#endif
    sum = lane_sum<32>(sum) + unpack(offset).x;
    if (applies_gelu) sum = gelu(sum);
    if (writes) *result = (half_t)pack(unpack(before).x + sum, 0);
  }
}

// out[head, row] = input[row, head] × weight[head], for a few rows and heads that are 64 wide.
// A block takes 64 columns of one head, and each of its threads eight values of the weights.
extern "C" __global__ void widen_heads(const half_t *input, const half_t *weight, half_t *out, number rows) {
  __shared__ float shares[16][64];
  const int head = blockIdx.y, line = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
  uint4 raw = *(const uint4 *)(weight + (number)(head * 64 + line) * WIDTH + blockIdx.x * 64 + column);
  await_inputs();
  for (int index = 0; index < rows; index++) {
    float factor = unpack(input[(index * gridDim.y + head) * 64 + line]).x;
    Eight weights = widen(raw);
    UNROLL for (int i = 0; i < 8; i++) {
      float sum = weights.at[i] * factor;
      sum += __shfl_xor_sync(~0u, sum, 8);
      sum += __shfl_xor_sync(~0u, sum, 16);
      if (line % 4 == 0) shares[line / 4][column + i] = sum;
    }
    __syncthreads();
    if (threadIdx.x < 64) {
      float sum = 0;
      UNROLL for (int warp = 0; warp < 16; warp++) sum += shares[warp][threadIdx.x];
      out[(head * rows + index) * WIDTH + blockIdx.x * 64 + threadIdx.x] = (half_t)pack(sum, 0);
    }
    __syncthreads();
  }
}
