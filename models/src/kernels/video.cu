// What lies between a video model's products, each in one pass over memory. Parameters are floats.
//
// ROW_LANES threads hold a row in their registers: some of a warp, or a whole block. Blocks go from
// the end, which the product before has left in the cache.
#define EPSILON __int_as_float(EPSILON_BITS)
#define PIECES ((WIDTH / 8 + ROW_LANES - 1) / ROW_LANES)
#define EACH_PIECE \
  UNROLL for (int piece = 0, at = threadIdx.x % ROW_LANES * 8; piece < PIECES; piece++, at += ROW_LANES * 8) if (WIDTH % (ROW_LANES * 8) == 0 || at < WIDTH)
#if IS_FLOAT
typedef float Value;
#else
typedef half_t Value;
#endif

__device__ inline number row_from_end() { return ((number)(gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x) / ROW_LANES; }

// Each use in a kernel has a TURN of its own.
template <int TURN> __device__ inline float row_sum(float value) {
  value = lane_sum<(ROW_LANES < 32 ? ROW_LANES : 32)>(value);
#if ROW_LANES > 32
  __shared__ float shares[ROW_LANES / 32];
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = value;
  __syncthreads();
  value = 0;
  UNROLL for (int warp = 0; warp < ROW_LANES / 32; warp++) value += shares[warp];
#endif
  return value;
}

// total += gate × addend, and out = layer norm(total) × scale + shift. The gate and the addend may be
// null. Every `length` rows, the gate goes on by `gate_pitch`, and the scale and the shift by `pitch`.
extern "C" __global__ void add_modulated_norm(half_t *total, const half_t *addend, const float *gate, const float *scale,
                                              const float *shift, half_t *out, number rows, number length,
                                              number gate_pitch, number pitch) {
  const number row = row_from_end(), sequence = (unsigned)row / (unsigned)length;
  await_inputs();
  if (row >= rows) return;
  uint4 raw[PIECES], more[PIECES] = {};
  EACH_PIECE {
    raw[piece] = *(const uint4 *)(total + row * WIDTH + at);
    if (addend) more[piece] = *(const uint4 *)(addend + row * WIDTH + at);
  }
  Eight x[PIECES], times, plus;
  auto read_affine = [&](int at) { times = load(scale + sequence * pitch + at), plus = load(shift + sequence * pitch + at); };
  // With registers to spare, nothing is left to be waited for after the sums.
  if (PIECES == 1) EACH_PIECE read_affine(at);
  float sum = 0, squares = 0;
  EACH_PIECE {
    x[piece] = widen(raw[piece]);
    Eight share;
    EACH share.at[i] = 1;
    if (gate) share = load(gate + sequence * gate_pitch + at);
    EACH sum += x[piece].at[i] += share.at[i] * widen(more[piece]).at[i];
  }
  if (addend) EACH_PIECE store(total + row * WIDTH + at, x[piece]);
  const float mean = row_sum<0>(sum) / WIDTH;
  EACH_PIECE {
    EACH x[piece].at[i] -= mean;
    squares += dot(x[piece], x[piece]);
  }
  const float factor = rsqrtf(row_sum<1>(squares) / WIDTH + EPSILON);
  EACH_PIECE {
    if (PIECES > 1) read_affine(at);
    EACH x[piece].at[i] = x[piece].at[i] * factor * times.at[i] + plus.at[i];
  }
  EACH_PIECE store(out + row * WIDTH + at, x[piece]);
}

// In place, for each of the first `parts` stretches of WIDTH in a row: an RMS norm over all its heads,
// and unless `turns` is null a rotation. That has a cosine and a sine for each position and pair.
extern "C" __global__ void norm_and_turn(half_t *projected, const float *gains, const float *turns, number rows,
                                         number parts, number pitch, number length) {
  const unsigned stretch = row_from_end(), row = stretch / (unsigned)parts, part = stretch % (unsigned)parts;
  half_t *own = projected + row * pitch + part * WIDTH;
  await_inputs();
  if (row >= rows) return;
  Eight x[PIECES];
  float squares = 0;
  EACH_PIECE x[piece] = load(own + at);
  EACH_PIECE {
    const Eight gain = load(gains + part * WIDTH + at);
    squares += dot(x[piece], x[piece]);
    EACH x[piece].at[i] *= gain.at[i];
  }
  if (turns) EACH_PIECE {
    const Eight turn = load(turns + row % (unsigned)length * HEAD_WIDTH + at % HEAD_WIDTH), y = x[piece];
    UNROLL for (int i = 0; i < 8; i += 2) {
      x[piece].at[i] = y.at[i] * turn.at[i] - y.at[i + 1] * turn.at[i + 1];
      x[piece].at[i + 1] = y.at[i] * turn.at[i + 1] + y.at[i + 1] * turn.at[i];
    }
  }
  const float factor = rsqrtf(row_sum<0>(squares) / WIDTH + EPSILON);
  EACH_PIECE {
    EACH x[piece].at[i] *= factor;
    store(own + at, x[piece]);
  }
}

// With x = product + bias + skip, `sum` gets x and `out` gets silu(gains × x / ‖x‖). All but the product
// may be null, and the sum may be the product. Every `length` pixels, `out` goes on by `pitch`.
extern "C" __global__ void add_pixel_norm(const Value *product, const float *bias, const Value *skip, const float *gains,
                                          Value *sum, Value *out, number rows, number length, number pitch) {
  const number row = min(row_from_end(), rows - 1);
  const bool is_inside = row == row_from_end();
  await_inputs();
  Eight x[PIECES], more[PIECES] = {};
  EACH_PIECE {
    x[piece] = load(product + row * WIDTH + at);
    if (skip) more[piece] = load(skip + row * WIDTH + at);
  }
  float squares = 0;
  EACH_PIECE {
    const Eight plus = bias ? load(bias + at) : Eight{};
    EACH x[piece].at[i] += plus.at[i] + more[piece].at[i];
    squares += dot(x[piece], x[piece]);
  }
  if (sum && is_inside) EACH_PIECE store(sum + row * WIDTH + at, x[piece]);
  const float factor = 1 / fmaxf(sqrtf(row_sum<1>(squares)), EPSILON);
  const unsigned item = (unsigned)row / (unsigned)length;
  if (out && is_inside) EACH_PIECE {
    const Eight gain = load(gains + at);
    EACH x[piece].at[i] *= factor * gain.at[i], x[piece].at[i] *= sigmoid(x[piece].at[i]);
    store(out + item * pitch + (row - item * length) * WIDTH + at, x[piece]);
  }
}
