// What lies between two products, each in one pass over memory. Parameters are floats.
#define EPSILON __int_as_float(EPSILON_BITS)

// total += gate × addend, and out = rms(total) × scale + shift. A block takes ROWS rows.
// The gate, the addend and the shift may be null. With BY_ROW the gate and the shift have a row for
// each, `pitch` apart and in half precision, and so does `more_scale`, which with 1 multiplies the scale.
#define ROWS 2
#if BY_ROW
typedef half_t Varying;
#else
typedef float Varying;
#endif
extern "C" __global__ void add_rms_norm(half_t *total, const half_t *addend, const Varying *gate,
                                        const float *scale, const Varying *shift, const Varying *more_scale,
                                        half_t *out, number rows, number pitch) {
  constexpr int WARPS = (WIDTH + 255) / 256;
  __shared__ float shares[ROWS][WARPS];
  const bool is_inside = threadIdx.x * 8 < WIDTH;
  const int at = is_inside ? threadIdx.x * 8 : 0, first = (gridDim.x - 1 - blockIdx.x) * ROWS;
  auto start = [&](int row) { return min((number)first + row, rows - 1) * WIDTH + at; };
  await_inputs();
  uint4 raw[ROWS], more[ROWS] = {};
  UNROLL for (int row = 0; row < ROWS; row++) {
    raw[row] = *(const uint4 *)(total + start(row));
    if (addend) more[row] = *(const uint4 *)(addend + start(row));
  }
  auto varying = [&](const Varying *values, int row, float otherwise) {
    Eight same;
    EACH same.at[i] = otherwise;
    return values ? load(values + (BY_ROW ? min((number)first + row, rows - 1) * pitch : 0) + at) : same;
  };
  Eight share[ROWS], times[ROWS], plus[ROWS];
  UNROLL for (int row = 0; row < ROWS; row++) {
    share[row] = varying(gate, row, 1), times[row] = load(scale + at), plus[row] = varying(shift, row, 0);
    if (BY_ROW) EACH times[row].at[i] *= 1 + varying(more_scale, row, 0).at[i];
  }
  Eight sums[ROWS];
  UNROLL for (int row = 0; row < ROWS; row++) {
    EACH sums[row].at[i] = widen(raw[row]).at[i] + share[row].at[i] * widen(more[row]).at[i];
    float squares = lane_sum<32>(is_inside ? dot(sums[row], sums[row]) : 0);
    if (threadIdx.x % 32 == 0) shares[row][threadIdx.x / 32] = squares;
  }
  __syncthreads();
  UNROLL for (int row = 0; row < ROWS; row++) if (is_inside && first + row < rows) {
    if (addend) store(total + start(row), sums[row]);
    float squares = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) squares += shares[row][warp];
    float factor = rsqrtf(squares / WIDTH + EPSILON);
    EACH sums[row].at[i] = sums[row].at[i] * factor * times[row].at[i] + plus[row].at[i];
    store(out + start(row), sums[row]);
  }
}

// Blocks go from the end, which the product before has left in the cache.
__device__ inline number piece_from_end() { return (number)(gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x; }

// out = silu(left) × right, or the same with a GELU, where a row of `both` is its left and then its right.
extern "C" __global__ void swiglu(const half_t *both, half_t *out, number rows, number is_gelu) {
  const number piece = piece_from_end(), row = piece / (WIDTH / 8);
  await_inputs();
  if (row >= rows) return;
  Eight left = load(both + row * WIDTH + piece * 8), right = load(both + (row + 1) * WIDTH + piece * 8);
  if (is_gelu) EACH left.at[i] = tanh_gelu(left.at[i]) * right.at[i];
  else EACH left.at[i] *= sigmoid(left.at[i]) * right.at[i];
  store(out + piece * 8, left);
}

// With x = product + bias + skip, `sum` gets x and `out` gets x + sin²(alpha x) / alpha.
// The skip and the sum may be null, and an output may be an input.
extern "C" __global__ void add_snake(const half_t *product, const float *bias, const half_t *skip,
                                     const float *alpha, const float *inverse, half_t *sum, half_t *out, number rows) {
  const number piece = piece_from_end(), at = piece % (WIDTH / 8) * 8;
  await_inputs();
  if (piece >= rows * (WIDTH / 8)) return;
  Eight x = load(product + piece * 8), more = skip ? load(skip + piece * 8) : Eight{};
  Eight plus = load(bias + at), rate = load(alpha + at), height = load(inverse + at);
  EACH x.at[i] += plus.at[i] + more.at[i];
  if (sum) store(sum + piece * 8, x);
  EACH x.at[i] = snake(x.at[i], rate.at[i], height.at[i]);
  store(out + piece * 8, x);
}
