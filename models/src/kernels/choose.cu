// Audio8's choice of one code from COUNT logits; `audio8/sampler.rs` has the rules. A block is a row.
//
// Nothing is sorted. The k-th highest of the threads' own peaks is no higher than the k-th highest
// logit, so the few logits from there up hold all that matter, and each counts those above it.
#define THREADS 256
#define EACH_THREAD ((COUNT + THREADS - 1) / THREADS)
#define FOR_OWN UNROLL for (int own = 0, at = threadIdx.x; own < EACH_THREAD; own++, at += THREADS)
// Chances are added as integers, whose sum doesn't depend on their order.
#define CERTAIN 1073741824.f

__device__ inline unsigned ordered(unsigned bits) { return bits ^ (bits >> 31 ? ~0u : 1u << 31); }

// Keys order logits by value, and equal ones by index.
__device__ inline unsigned key_of(unsigned bits, int index) { return (ordered(bits << 16) & 0xffff0000) | (0xffff - index); }
__device__ inline int index_of(unsigned key) { return 0xffff - (key & 0xffff); }
__device__ inline float value_of(unsigned key) { return unpack((key >> 31 ? key ^ 1u << 31 : ~key) >> 16).x; }

__device__ inline unsigned mix(unsigned x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

// `codes` is rows × `capacity` frames × BOOKS. `next` gets the code's row of `table`.
// `noise`, if there is any, is rows × `capacity` × draws × `noise_pitch`. Floats come as their bits.
extern "C" __global__ void __launch_bounds__(THREADS)
choose(const half_t *logits, const number *seeds, const number *frames, number *codes, const half_t *table, half_t *next,
       const float *noise, number noise_pitch, number pitch, number capacity, number book, number top_k, number window,
       number heat_bits, number top_p_bits, number other_heat_bits, number other_top_p_bits) {
  extern __shared__ uint2 listed[];
  __shared__ __align__(16) unsigned peaks[THREADS];
  __shared__ unsigned lowest, count;
  __shared__ float sums[THREADS / 32];
  __shared__ uint2 best[2][THREADS / 32];
  const int thread = threadIdx.x, row = blockIdx.x;
  if (thread == 0) lowest = count = 0;
  await_inputs();
  const int frame = frames[row];
  const unsigned seed = mix(seeds[row]);
  unsigned keys[EACH_THREAD], peak = 0;
  FOR_OWN peak = max(peak, keys[own] = at < COUNT ? key_of(logits[row * pitch + at], at) : 0);
  peaks[thread] = peak;
  __syncthreads();

  unsigned highest = 0;
  int higher = 0;
  _Pragma("unroll 16") for (int other = 0; other < THREADS; other += 4) {
    const uint4 four = *(const uint4 *)(peaks + other);
    higher += (four.x > peak) + (four.y > peak) + (four.z > peak) + (four.w > peak);
  }
  EACH highest = max(highest, peaks[i * 32 + thread % 32]);
  const float top = value_of(highest = __reduce_max_sync(~0u, highest));
  if (higher == top_k - 1) lowest = peak;
  float sum = 0;
  FOR_OWN if (at < COUNT) sum += __expf(value_of(keys[own]) - top);
  sums[thread / 32] = lane_sum<32>(sum);
  __syncthreads();
  sum = 0;
  EACH sum += sums[i];
  FOR_OWN if (at < COUNT && keys[own] >= lowest)
    listed[atomicAdd(&count, 1)] = make_uint2(keys[own], __expf(value_of(keys[own]) - top) * __fdividef(CERTAIN, sum));
  __syncthreads();

  // The first book draws twice, and the second draw stands in for a repeat.
  const int draws = book == 0 ? 2 : 1;
  uint2 winner[2] = {make_uint2(0, index_of(highest)), make_uint2(0, index_of(highest))};
  for (int place = thread; place < count; place += THREADS) {
    const unsigned key = listed[place].x;
    unsigned rank = 0, covered = 0;
    _Pragma("unroll 8") for (int other = 0; other < count; other++)
      if (listed[other].x >= key) rank++, covered += listed[other].y;
    UNROLL for (int draw = 0; draw < 2; draw++) {
      const float top_p = __int_as_float(draw ? other_top_p_bits : top_p_bits);
      if (draw >= draws || !(rank == 1 || rank <= top_k && (top_p >= 1 || covered <= top_p * CERTAIN))) continue;
      const int turn = frame * (BOOKS + 1) + (book ? book + 1 : draw);
      const float uniform = noise ? noise[(row * capacity * (BOOKS + 1) + turn) * noise_pitch + index_of(key)]
                                  : ((mix(mix(seed + turn) ^ mix(index_of(key))) >> 9) + 0.5f) / (1 << 23);
      const float score = (value_of(key) - top) / __int_as_float(draw ? other_heat_bits : heat_bits) - __logf(-logf(uniform));
      const unsigned bits = ordered(__float_as_uint(score));
      if (bits > winner[draw].x) winner[draw] = make_uint2(bits, index_of(key));
    }
  }
  UNROLL for (int draw = 0; draw < 2; draw++) {
    const unsigned score = __reduce_max_sync(~0u, winner[draw].x);
    best[draw][thread / 32] = make_uint2(score, __reduce_min_sync(~0u, winner[draw].x == score ? winner[draw].y : ~0u));
  }
  __syncthreads();
  UNROLL for (int draw = 0; draw < 2; draw++) {
    winner[draw] = best[draw][0];
    EACH if (best[draw][i].x > winner[draw].x) winner[draw] = best[draw][i];
  }

  number *own_codes = codes + row * capacity * BOOKS;
  int code = winner[0].y;
  if (book == 0) {
    bool repeats = false;
    for (int earlier = max(1, frame - (int)window) + thread; earlier < frame; earlier += THREADS)
      repeats |= own_codes[earlier * BOOKS] == code;
    if (__syncthreads_or(repeats) && code < SIZE) code = winner[1].y;
  }
  if (thread == 0) own_codes[frame * BOOKS + book] = code;
  for (int at = thread * 8; at < WIDTH; at += THREADS * 8)
    *(uint4 *)(next + row * WIDTH + at) = *(const uint4 *)(table + min(code, SIZE - 1) * WIDTH + at);
}
