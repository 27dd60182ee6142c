// A linear layer for up to eight rows, with what comes before and after it.
//
// Such a layer's time is that of reading its weights. So one more warp brings all of a block's into
// shared memory while the kernels before it still run, and the others then share out the WIDTH.
//
// A norm multiplies each row by one number, which can be done after the product. A shift is not so
// multiplied, and goes through the tensor cores as eight more rows.
// The kB that are fetched at once.
#define HEAD_START 16
#define WARPS 8
#define THREADS 256
#define CHUNKS ((WIDTH + THREADS - 1) / THREADS)
// Two lines together cover all the banks.
#define LINE_PITCH ((WIDTH * 2 + 127) / 128 * 128 + 64)

enum { PLAIN, ADDS, SWIGLU, GELU, STORES, TANH_GELU };

__device__ inline uint4 multiply_add(uint4 a, uint4 b, uint4 c) {
  uint4 result;
  UNROLL for (int i = 0; i < 4; i++)
    asm("fma.rn." HALF_NAME "x2 %0, %1, %2, %3;" : "=r"((&result.x)[i]) : "r"((&a.x)[i]), "r"((&b.x)[i]), "r"((&c.x)[i]));
  return result;
}

// One warp copies `count` lines to `to`, and waits for them. On Hopper it takes `pace` cycles for
// each kB, or the kernels that are running would find their own few reads queued behind all these.
template <class Source> __device__ inline void fetch_lines(unsigned to, int count, int pace, Source source) {
#if HAS_WARPGROUPS
  __shared__ __align__(8) unsigned long long arrived;
  const unsigned barrier = (unsigned)__cvta_generic_to_shared(&arrived), start = clock(), lane = threadIdx.x % 32;
  if (lane == 0)
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;"
                 "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(count * WIDTH * 2) : "memory");
  __syncwarp();
  _Pragma("unroll 1") for (int line = 0; line < count; line++) {
    while ((int)((unsigned)clock() - start) < (line * WIDTH / 512 - HEAD_START) * pace) __nanosleep(20);
    // Weights are read once, and should not push anything else out of the cache.
    if (lane == 0)
      asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
                   "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy;}"
                   ::"r"(to + line * LINE_PITCH), "l"(source(line)), "n"(WIDTH * 2), "r"(barrier) : "memory");
  }
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra again;}"
               ::"r"(barrier) : "memory");
#else
  for (int line = 0; line < count; line++)
    _Pragma("unroll 4") for (int at = threadIdx.x % 32 * 8; at < WIDTH; at += 256)
      copy_async(to + line * LINE_PITCH + at * 2, source(line) + at, true);
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// A block takes `columns` of the outputs, and a thread finishes two of them for one row.
// `shift`, `scale` and `gate` have rows that are `pitch` apart. The bias and the gate may be null.
extern "C" __global__ void __launch_bounds__(THREADS + 32, MODULATES ? 2 : 3)
thin_product(const half_t *input, const half_t *gains, const half_t *shift, const half_t *scale, const half_t *weight,
             const half_t *bias, const half_t *gate, half_t *out, number rows, number outputs, number columns, number pitch,
             number pace,
             half_t *cache, const number *bases, const number *positions, const float *turns, number ring) {
  extern __shared__ __align__(128) char memory[];
  __shared__ float squares[WARPS][8];
  const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int first = blockIdx.x * columns, count = min((int)columns, (int)outputs - first);
  if (warp == WARPS) {
    let_next_kernel_start();
    fetch_lines((unsigned)__cvta_generic_to_shared(memory), count, pace, [&](int line) {
      return weight + (number)(ENDING == SWIGLU ? (first + line) / 2 + line % 2 * (outputs / 2) : first + line) * WIDTH;
    });
    asm volatile("bar.arrive 1, %0;" ::"n"(THREADS + 32) : "memory");
    return;
  }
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
  asm volatile("cp.async.wait_all; bar.sync 1, %0;" ::"n"(THREADS + 32) : "memory");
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
  asm volatile("bar.sync 2, %0;" ::"n"(THREADS) : "memory");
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
  else if (ENDING == TANH_GELU) *result = pack(tanh_gelu(a), tanh_gelu(b));
  else *result = pack(unpack(before).x + unpack(share).x * a, unpack(before).y + unpack(share).y * b);
}
