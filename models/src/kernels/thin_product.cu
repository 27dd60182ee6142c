// A linear layer for up to eight rows, with what comes before and after it.
//
// Such a layer's time is that of reading its weights. So a block brings all of its own into shared
// memory while the kernels before it still run, and its warps then share out the WIDTH.
//
// A norm multiplies each row by one number, which can be done after the product. A shift is not so
// multiplied, and goes through the tensor cores as eight more rows.
#define WARPS 8
#define THREADS 256
#define CHUNKS ((WIDTH + THREADS - 1) / THREADS)
// Two lines together cover all the banks.
#define LINE_PITCH ((WIDTH * 2 + 127) / 128 * 128 + 64)

enum { PLAIN, ADDS, SWIGLU, GELU, STORES };

__device__ inline uint4 multiply_add(uint4 a, uint4 b, uint4 c) {
  uint4 result;
  UNROLL for (int i = 0; i < 4; i++)
    asm("fma.rn." HALF_NAME "x2 %0, %1, %2, %3;" : "=r"((&result.x)[i]) : "r"((&a.x)[i]), "r"((&b.x)[i]), "r"((&c.x)[i]));
  return result;
}

// Starts to copy `count` lines to `to`, and then waits for them. The whole block takes part.
struct Lines {
  unsigned barrier;

  template <class Source> __device__ Lines(unsigned to, int count, Source source) {
#if HAS_WARPGROUPS
    __shared__ __align__(8) unsigned long long arrived;
    barrier = (unsigned)__cvta_generic_to_shared(&arrived);
    if (threadIdx.x == 0)
      asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;"
                   "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(count * WIDTH * 2) : "memory");
    __syncthreads();
    // Weights are read once, and should not push anything else out of the cache.
    for (int line = threadIdx.x % 32 * WARPS + threadIdx.x / 32; line < count; line += THREADS)
      asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                   "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy;}"
                   ::"r"(to + line * LINE_PITCH), "l"(source(line)), "n"(WIDTH * 2), "r"(barrier) : "memory");
#else
    for (int piece = threadIdx.x; piece < count * (WIDTH / 8); piece += THREADS) {
      const int line = piece / (WIDTH / 8), at = piece % (WIDTH / 8) * 8;
      copy_async(to + line * LINE_PITCH + at * 2, source(line) + at, true);
    }
    commit_copies();
#endif
  }

  __device__ void wait() const {
#if HAS_WARPGROUPS
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra again;}"
                 ::"r"(barrier) : "memory");
#else
    await_copies<0>();
#endif
  }
};

// A block takes `columns` of the outputs, and a thread finishes two of them for one row.
// `shift`, `scale` and `gate` have rows that are `pitch` apart. The bias and the gate may be null.
extern "C" __global__ void __launch_bounds__(THREADS, MODULATES ? 2 : WIDTH > 1024 ? 3 : 4)
thin_product(const half_t *input, const half_t *gains, const half_t *shift, const half_t *scale, const half_t *weight,
             const half_t *bias, const half_t *gate, half_t *out, number rows, number outputs, number columns, number pitch,
             half_t *cache, const number *bases, const number *positions, const float *turns, number ring) {
  extern __shared__ __align__(128) char memory[];
  __shared__ float squares[WARPS][8];
  const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int first = blockIdx.x * columns, count = min((int)columns, (int)outputs - first);
  const Lines lines((unsigned)__cvta_generic_to_shared(memory), count, [&](int line) {
    return weight + (number)(ENDING == SWIGLU ? (first + line) / 2 + line % 2 * (outputs / 2) : first + line) * WIDTH;
  });
#define FOR_CHUNKS UNROLL for (int chunk = 0, at = warp * 32 + quarter * 8; chunk < CHUNKS; chunk++, at += THREADS)

  uint4 times[CHUNKS] = {};
  if (NORMALIZES) FOR_CHUNKS if (at < WIDTH) times[chunk] = *(const uint4 *)(gains + at);
  const int row = threadIdx.x / (count / 2), own = threadIdx.x % (count / 2) * 2, column = first + own;
  const bool finishes = row < rows;
  const float2 offset = unpack(bias ? *(const unsigned *)(bias + column) : 0);
  Destination stored;
  if (ENDING == STORES && finishes) stored = destination(out, cache, bases, positions, turns, ring, row, column);
  await_inputs();

  // With no norm the input may be too wide for registers, and waits in lines after the weights.
  const int staged = (columns + line) * LINE_PITCH;
  uint4 upper[CHUNKS] = {}, lower[CHUNKS] = {}, more[CHUNKS] = {};
  FOR_CHUNKS if (line < rows && at < WIDTH) {
    if (NORMALIZES) upper[chunk] = *(const uint4 *)(input + line * WIDTH + at);
    else copy_async((unsigned)__cvta_generic_to_shared(memory) + staged + at * 2, input + line * WIDTH + at, true);
    if (MODULATES) lower[chunk] = *(const uint4 *)(shift + line * pitch + at), more[chunk] = *(const uint4 *)(scale + line * pitch + at);
  }
  unsigned *result = (unsigned *)(out + row * outputs + column), before = 0, share = pack(1, 1);
  if (ENDING == ADDS && finishes) {
    before = *result;
    if (gate) share = *(const unsigned *)(gate + row * pitch + column);
  }
  if (NORMALIZES) {
    float sum = 0;
    FOR_CHUNKS {
      sum += dot(widen(upper[chunk]), widen(upper[chunk]));
      upper[chunk] = multiply_add(upper[chunk], times[chunk], {});
      if (MODULATES) upper[chunk] = multiply_add(upper[chunk], more[chunk], upper[chunk]);
    }
    squares[warp][line] = lane_sum<4>(sum);
  }

  // For each warp, row and pair of columns: the product, and that of the shift.
  float2 *parts = (float2 *)(memory + (columns + (NORMALIZES ? 0 : rows)) * LINE_PITCH);
  const int pairs = columns / 2, each = rows * pairs * (1 + MODULATES);
  lines.wait();
  if (!NORMALIZES) asm volatile("cp.async.wait_all;" ::: "memory");
  _Pragma("unroll 1") for (int tile = 0; tile < count; tile += 8) {
    const char *weights = memory + min(tile + line, count - 1) * LINE_PITCH;
    float sums[2][4] = {};
    FOR_CHUNKS {
      const uint4 left = !NORMALIZES && line < rows && at < WIDTH ? *(const uint4 *)(memory + staged + at * 2) : upper[chunk];
      multiply_chunk(sums[chunk % 2], left, lower[chunk], at < WIDTH ? *(const uint4 *)(weights + at * 2) : uint4{});
    }
    if (line < rows && tile + quarter * 2 < count) UNROLL for (int half = 0; half <= MODULATES; half++)
      parts[warp * each + (half * rows + line) * pairs + tile / 2 + quarter] =
          make_float2(sums[0][half * 2] + sums[1][half * 2], sums[0][half * 2 + 1] + sums[1][half * 2 + 1]);
  }
  __syncthreads();
  if (!finishes) return;

  float2 sums[2] = {};
  float square = 0;
  UNROLL for (int other = 0; other < WARPS; other++) {
    UNROLL for (int half = 0; half <= MODULATES; half++) {
      const float2 part = parts[other * each + (half * rows + row) * pairs + own / 2];
      sums[half].x += part.x, sums[half].y += part.y;
    }
    if (NORMALIZES) square += squares[other][row];
  }
  const float factor = NORMALIZES ? rsqrtf(square / WIDTH + __int_as_float(EPSILON_BITS)) : 1;
  const float a = sums[0].x * factor + sums[1].x + offset.x, b = sums[0].y * factor + sums[1].y + offset.y;
  if (ENDING == STORES) stored.take(a, b);
  else if (ENDING == SWIGLU) out[(row * outputs + column) / 2] = (half_t)pack(a * sigmoid(a) * b, 0);
  else if (ENDING == GELU) *result = pack(gelu(a), gelu(b));
  else *result = pack(unpack(before).x + unpack(share).x * a, unpack(before).y + unpack(share).y * b);
}
