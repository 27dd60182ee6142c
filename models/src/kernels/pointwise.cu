// What lies between two products, each in one pass over memory. Parameters are floats.
#define EPSILON __int_as_float(EPSILON_BITS)

// total += gate × addend, and out = rms(total) × scale + shift. A block takes a row.
// The gate, the addend and the shift may be null.
extern "C" __global__ void add_rms_norm(half_t *total, const half_t *addend, const float *gate,
                                        const float *scale, const float *shift, half_t *out) {
  constexpr int WARPS = (WIDTH + 255) / 256;
  __shared__ float shares[WARPS];
  const int at = threadIdx.x * 8;
  const number start = (number)(gridDim.x - 1 - blockIdx.x) * WIDTH + at;
  await_inputs();
  Eight row = {}, times = {}, plus = {};
  if (at < WIDTH) {
    row = load(total + start);
    times = load(scale + at);
    if (shift) plus = load(shift + at);
    if (addend) {
      Eight more = load(addend + start), share = gate ? load(gate + at) : Eight{{1, 1, 1, 1, 1, 1, 1, 1}};
      EACH row.at[i] += share.at[i] * more.at[i];
      store(total + start, row);
    }
  }
  float squares = lane_sum<32>(dot(row, row));
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = 0;
  UNROLL for (int warp = 0; warp < WARPS; warp++) squares += shares[warp];
  float factor = rsqrtf(squares / WIDTH + EPSILON);
  EACH row.at[i] = row.at[i] * factor * times.at[i] + plus.at[i];
  if (at < WIDTH) store(out + start, row);
}

// Blocks go from the end, which the product before has left in the cache.
__device__ inline number piece_from_end() { return (number)(gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x; }

// out = silu(left) × right, where a row of `both` is its left and then its right.
extern "C" __global__ void swiglu(const half_t *both, half_t *out, number rows) {
  const number piece = piece_from_end(), row = piece / (WIDTH / 8);
  await_inputs();
  if (row >= rows) return;
  Eight left = load(both + row * WIDTH + piece * 8), right = load(both + (row + 1) * WIDTH + piece * 8);
  EACH left.at[i] *= sigmoid(left.at[i]) * right.at[i];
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
