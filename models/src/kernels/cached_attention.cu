// One new token's self-attention. A block is one head of one row, and a few lanes take each position.
#define LANES (HEAD_WIDTH / 8)
#define GROUPS (128 / LANES)

// projected: [rows, query | key | value]. cache: [rows, capacity, key | value].
extern "C" __global__ void cached_attention(const half_t *projected, half_t *cache, const number *positions,
                                            const bool *is_live, half_t *out, number capacity) {
  __shared__ float peaks[GROUPS], sums[GROUPS], values[GROUPS][HEAD_WIDTH];
  await_inputs();
  number row = blockIdx.y, width = gridDim.x * HEAD_WIDTH, position = positions[row];
  int group = threadIdx.x / LANES, part = threadIdx.x % LANES * 8, column = blockIdx.x * HEAD_WIDTH + part;
  unsigned mask = (~0u >> (32 - LANES)) << (threadIdx.x % 32 / LANES * LANES);
  unsigned *result = (unsigned *)(out + row * width + blockIdx.x * HEAD_WIDTH);
  if (!is_live[row]) {
    if (threadIdx.x < HEAD_WIDTH / 2) result[threadIdx.x] = 0;
    return;
  }
  const half_t *newest = projected + (row * 3 + 1) * width + column;
  half_t *stored = cache + row * capacity * 2 * width + column;
  if (group < 2) *(uint4 *)(stored + (position * 2 + group) * width) = *(const uint4 *)(newest + group * width);

  Eight query = load(newest - width), mixed = {};
  float peak = MINUS_INFINITY, sum = 0;
  for (number earlier = group; earlier <= position; earlier += GROUPS) {
    const half_t *entry = earlier == position ? newest : stored + earlier * 2 * width;
    Eight key = load(entry), value = load(entry + width);
    float score = lane_sum<LANES>(dot(query, key), mask) * rsqrtf(HEAD_WIDTH);
    float higher = fmaxf(peak, score), kept = __expf(peak - higher), weight = __expf(score - higher);
    UNROLL for (int i = 0; i < 8; i++) mixed.at[i] = mixed.at[i] * kept + weight * value.at[i];
    sum = sum * kept + weight;
    peak = higher;
  }
  UNROLL for (int i = 0; i < 8; i++) values[group][part + i] = mixed.at[i];
  if (part == 0) peaks[group] = peak, sums[group] = sum;
  __syncthreads();

  if (threadIdx.x >= HEAD_WIDTH / 2) return;
  float low = 0, high = 0, total = 0;
  UNROLL for (int other = 0; other < GROUPS; other++) peak = fmaxf(peak, peaks[other]);
  UNROLL for (int other = 0; other < GROUPS; other++) {
    float weight = __expf(peaks[other] - peak);
    total += weight * sums[other];
    low += weight * values[other][2 * threadIdx.x];
    high += weight * values[other][2 * threadIdx.x + 1];
  }
  result[threadIdx.x] = pack(low / total, high / total);
}
