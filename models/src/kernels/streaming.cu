// Causal convolutions over a piece of each of several signals, which are steps × WIDTH.
//
// A signal's `past` is two copies of the steps before its piece. Its phase says which to read, or is
// negative if there are only zeros. The other copy is written. With no `past` there are only zeros.
// A signal is `total` plus the `addend`, if there is one.
#define THREADS 256
#define LANES (WIDTH / 8)

struct Signal {
  const half_t *total, *addend;
  half_t *past;
  int phase, kept;

  __device__ Signal(const half_t *all, const half_t *more, half_t *pasts, const number *phases, number steps, int kept)
      : total(all + blockIdx.y * steps * WIDTH), addend(more ? more + blockIdx.y * steps * WIDTH : nullptr),
        past(pasts ? pasts + (number)blockIdx.y * 2 * kept * WIDTH : nullptr), phase(pasts ? phases[blockIdx.y] : -1), kept(kept) {}

  __device__ Eight present(number step, int at) const {
    Eight values = load(total + step * WIDTH + at), more = addend ? load(addend + step * WIDTH + at) : Eight{};
    EACH values.at[i] += more.at[i];
    return values;
  }
  __device__ uint4 earlier(int line, int at) const {
    return phase < 0 ? uint4{} : *(const uint4 *)(past + (phase * kept + line) * WIDTH + at);
  }
  __device__ half_t *later(int line, int at) const { return past + ((phase == 0) * kept + line) * WIDTH + at; }
};

// Lays out each output's `taps` inputs in a row, so that a product does the rest. Zeros follow the piece.
extern "C" __global__ void gather_windows(const half_t *total, const half_t *addend, half_t *past, const number *phases,
                                          half_t *out, number steps, number outputs, number taps, number stride) {
  const unsigned piece = blockIdx.x * THREADS + threadIdx.x, line = piece / LANES, lines = outputs * taps;
  const int at = piece % LANES * 8, kept = taps - stride;
  await_inputs();
  if (line >= lines + (past ? kept : 0)) return;
  const Signal signal(total, addend, past, phases, steps, kept);
  const int step = (line < lines ? line / (int)taps * stride + line % (int)taps : steps + line - lines) - kept;
  store(line < lines ? out + ((number)blockIdx.y * lines + line) * WIDTH + at : signal.later(line - lines, at),
        step < 0 ? widen(signal.earlier(step + kept, at)) : step < steps ? signal.present(step, at) : Eight{});
}

#if CHANNELS
#define KEPT 6
#define AT_ONCE (THREADS / LANES)

// All the block's threads must call it together.
__device__ inline Eight normed(Eight values, const Eight &gains) {
  float squares = lane_sum<(LANES < 32 ? LANES : 32)>(dot(values, values));
  if (LANES > 32) {
    __shared__ float shares[THREADS / 32];
    __syncthreads();
    shares[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = 0;
    UNROLL for (int warp = 0; warp < LANES / 32; warp++) squares += shares[threadIdx.x / LANES * (LANES / 32) + warp];
  }
  const float factor = rsqrtf(squares / CHANNELS + __int_as_float(EPSILON_BITS));
  EACH values.at[i] *= factor * gains.at[i];
  return values;
}

// sum = signal + depthwise(norm(signal)), and out = another norm of that. A block takes TILE steps.
// `parameters` is lines of WIDTH: the seven taps, the bias, and the two norms' gains.
extern "C" __global__ void __launch_bounds__(THREADS)
mix_steps(const half_t *total, const half_t *addend, half_t *past, const number *phases, const float *parameters,
          half_t *sum, half_t *out, number steps) {
  extern __shared__ __align__(16) half_t lines[][WIDTH];
  const int at = threadIdx.x % LANES * 8, own = threadIdx.x / LANES, first = blockIdx.x * TILE;
  const int count = min(TILE, (int)steps - first);
  Eight table[KEPT + 4];
  UNROLL for (int line = 0; line < KEPT + 4; line++) table[line] = load(parameters + line * WIDTH + at);
  await_inputs();
  const Signal signal(total, addend, past, phases, steps, KEPT);

  if (first == 0) UNROLL for (int start = 0; start < KEPT; start += AT_ONCE)
    if (start + own < KEPT) *(uint4 *)&lines[start + own][at] = signal.earlier(start + own, at);
  for (int start = first == 0 ? 0 : -KEPT; start < count; start += AT_ONCE) {
    const int step = min(start + own, count - 1);
    store(&lines[KEPT + step][at], normed(signal.present(first + step, at), table[KEPT + 2]));
  }
  __syncthreads();
  if (past && first + count == steps)
    for (int line = own; line < KEPT; line += AT_ONCE) *(uint4 *)signal.later(line, at) = *(uint4 *)&lines[count + line][at];
  for (int start = 0; start < count; start += AT_ONCE) {
    const int step = min(start + own, count - 1);
    Eight values = signal.present(first + step, at);
    EACH values.at[i] += table[KEPT + 1].at[i];
    UNROLL for (int tap = 0; tap <= KEPT; tap++) {
      const Eight seen = load(&lines[step + tap][at]);
      EACH values.at[i] += seen.at[i] * table[tap].at[i];
    }
    const Eight result = normed(values, table[KEPT + 3]);
    const number place = (blockIdx.y * steps + first + step) * WIDTH + at;
    if (start + own < count) store(sum + place, values), store(out + place, result);
  }
}
#endif
