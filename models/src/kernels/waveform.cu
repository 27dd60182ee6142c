// A convolution of a waveform into WIDTH channels, whose result is written once, GELU included.
//
// A block takes STEPS steps, and each of its threads eight channels. `owners` says which of the
// `kernels` each block uses. A kernel is TAPS rows of WIDTH floats, and then the bias.
#define HEARD ((STEPS - 1) * STRIDE + TAPS)

extern "C" __global__ void __launch_bounds__(WIDTH / 8)
convolve_waveform(const float *samples, const number *owners, const float *kernels, half_t *out, number applies_gelu) {
  __shared__ float heard[HEARD];
  const number first = (number)blockIdx.x * STEPS;
  await_inputs();
  for (int at = threadIdx.x; at < HEARD; at += WIDTH / 8) heard[at] = samples[first * STRIDE + at];
  const float *own = kernels + owners[blockIdx.x] * (TAPS + 1) * WIDTH + threadIdx.x * 8;
  Eight weights[TAPS + 1];
  UNROLL for (int tap = 0; tap <= TAPS; tap++) weights[tap] = load(own + tap * WIDTH);
  __syncthreads();
  for (int step = 0; step < STEPS; step++) {
    Eight sum = weights[TAPS];
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
      const float sample = heard[step * STRIDE + tap];
      EACH sum.at[i] += sample * weights[tap].at[i];
    }
    if (applies_gelu) EACH sum.at[i] = gelu(sum.at[i]);
    store(out + (first + step) * WIDTH + threadIdx.x * 8, sum);
  }
}
