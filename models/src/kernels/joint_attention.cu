// Attention over a sequence's own rows and some rows of a context, with heads 64 wide.
//
// A row of `projected` is its query, key, value and gate. A row of a context starts with a key and
// a value. `gains` is the queries' and then the keys'. Only HEAD_WIDTH values of a head are not zero.
#define WIDTH (HEADS * 64)
#define QUERIES 64
#define THREADS 128
#define KEYS 64
#define STAGES 3
#define TILE_BYTES (KEYS * LINE_BYTES)

// Eight lanes normalise and rotate one head. `turn` has a cosine and a sine for each pair.
__device__ inline Eight prepared(Eight values, const Eight &gain, const Eight &turn) {
  float factor = rsqrtf(lane_sum<8>(dot(values, values)) / HEAD_WIDTH + __int_as_float(EPSILON_BITS));
  UNROLL for (int i = 0; i < 8; i += 2) {
    float a = values.at[i] * factor * gain.at[i], b = values.at[i + 1] * factor * gain.at[i + 1];
    values.at[i] = a * turn.at[i] - b * turn.at[i + 1];
    values.at[i + 1] = a * turn.at[i + 1] + b * turn.at[i];
  }
  return values;
}

// A head that is not rotated stays at position 0.
__device__ inline Eight turn_at(const float *turns, int position, int column) {
  return load(turns + (column < ROTATED * 64 ? position * 64 : 0) + column % 64);
}

// In place. Every block of queries reads all the keys, so they are prepared beforehand.
extern "C" __global__ void prepare_keys(half_t *projected, const float *gains, const float *turns, number length,
                                        number rows) {
  const int piece = (gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x, at = piece % (WIDTH / 8) * 8;
  const int row = min(piece / (WIDTH / 8), (int)rows - 1);
  half_t *key = projected + (number)row * 4 * WIDTH + WIDTH + at;
  const Eight gain = load(gains + WIDTH + at), turn = turn_at(turns, row % (int)length, at);
  await_inputs();
  Eight values = prepared(load(key), gain, turn);
  if (row == piece / (WIDTH / 8)) store(key, values);
}

// A block takes 64 queries of one head. A sequence's span is how many of its own rows are keys,
// its first row in the context, and how many rows it has there.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
joint_attention(const half_t *projected, const float *gains, const float *turns, const half_t *context,
                const int *spans, half_t *out, number length, number context_offset, number context_pitch) {
  extern __shared__ __align__(1024) char memory[];
  const int thread = threadIdx.x, lane = thread % 32, first = thread / 32 * 16, piece = lane % 8;
  const int head = blockIdx.y, column = head * 64 + piece * 8, sequence = gridDim.z - 1 - blockIdx.z;
  const unsigned tiles = (unsigned)__cvta_generic_to_shared(memory);
  const half_t *rows = projected + sequence * length * 4 * WIDTH + column;
  auto query_row = [&](int turn) { return min((int)blockIdx.x * QUERIES + first + turn * 4 + lane / 8, (int)length - 1); };
  Eight gain = load(gains + column), rotations[4];
  UNROLL for (int turn = 0; turn < 4; turn++) rotations[turn] = turn_at(turns, query_row(turn), column);
  await_inputs();
  uint4 raw[4];
  UNROLL for (int turn = 0; turn < 4; turn++) raw[turn] = *(const uint4 *)(rows + query_row(turn) * (4 * WIDTH));
  const int own = spans[sequence * 3], total = own + spans[sequence * 3 + 2], count = (total + KEYS - 1) / KEYS;
  const half_t *others = context + (spans[sequence * 3 + 1] - own) * context_pitch + context_offset + column;

  auto fetch = [&](int tile) {
    constexpr int LINES = THREADS / 8;
    const unsigned to = tiles + tile % STAGES * 2 * TILE_BYTES + swizzled(thread / 8, piece);
    const int start = tile * KEYS + thread / 8;
    if ((tile + 1) * KEYS <= own) {
      UNROLL for (int line = 0; line < KEYS; line += LINES) UNROLL for (int part = 0; part < 2; part++)
        copy_async(to + line * LINE_BYTES + part * TILE_BYTES, rows + start * (4 * WIDTH) + (line * 4 + 1 + part) * WIDTH, true);
    } else if (tile < count) {
      UNROLL for (int line = 0; line < KEYS; line += LINES) {
        const bool is_there = start + line < total;
        const int at = is_there ? start + line : 0;
        const half_t *key = at < own ? rows + at * (4 * WIDTH) + WIDTH : others + at * (int)context_pitch;
        copy_async(to + line * LINE_BYTES, key, is_there);
        copy_async(to + line * LINE_BYTES + TILE_BYTES, key + WIDTH, is_there);
      }
    }
    commit_copies();
  };
  UNROLL for (int tile = 0; tile < STAGES - 2; tile++) fetch(tile);

  // Each warp turns its queries, and later its results, from one layout to the other in these lines.
  constexpr int SCRATCH = STAGES * 2 * TILE_BYTES;
  UNROLL for (int turn = 0; turn < 4; turn++)
    store((half_t *)(memory + SCRATCH + swizzled(first + turn * 4 + lane / 8, piece)), prepared(widen(raw[turn]), gain, rotations[turn]));
  __syncwarp();
  unsigned query[4][4], weights[4][4];
  UNROLL for (int step = 0; step < 4; step++)
    LOAD_MATRICES("", query[step], tiles + SCRATCH + swizzled(first + lane % 16, step * 2 + lane / 16));

  const float scale = 1.44269504f * rsqrtf(HEAD_WIDTH);
  float scores[8][4] = {}, mixed[8][4] = {}, peak[2] = {MINUS_INFINITY, MINUS_INFINITY}, sum[2] = {}, kept[2];
  auto score = [&](int tile) {
    await_copies<STAGES - 3>();
    pin(mixed);
    begin_products();
    UNROLL for (int step = 0; step < 4; step++)
      multiply<false>(scores, query[step], tiles + tile % STAGES * 2 * TILE_BYTES, step, step > 0);
    commit_products();
  };
  auto mix = [&](int tile) {
    UNROLL for (int step = 0; step < 4; step++)
      multiply<true>(mixed, weights[step], tiles + (tile % STAGES * 2 + 1) * TILE_BYTES, step, true);
    commit_products();
  };
  auto exponentiate = [&](int tile) {
    pin(scores);
    if (tile == count - 1) EACH UNROLL for (int j = 0; j < 4; j++)
      if (tile * KEYS + i * 8 + lane % 4 * 2 + j % 2 >= total) scores[i][j] = MINUS_INFINITY;
    UNROLL for (int lower = 0; lower < 2; lower++) {
      float higher = peak[lower];
      EACH higher = fmaxf(higher, fmaxf(scores[i][lower * 2], scores[i][lower * 2 + 1]));
      higher = lane_max<4>(higher);
      kept[lower] = power_of_two((peak[lower] - higher) * scale);
      peak[lower] = higher;
      sum[lower] *= kept[lower];
      EACH UNROLL for (int j = lower * 2; j < lower * 2 + 2; j++)
        sum[lower] += scores[i][j] = power_of_two(scores[i][j] * scale - higher * scale);
    }
  };
  auto round_weights = [&] {
    EACH UNROLL for (int lower = 0; lower < 2; lower++)
      weights[i / 2][i % 2 * 2 + lower] = pack(scores[i][lower * 2], scores[i][lower * 2 + 1]);
  };

  score(0);
  fetch(STAGES - 2);
  await_products<0>();
  exponentiate(0);
  round_weights();
  // The last tile's values are mixed while this one's scores are exponentiated.
  for (int tile = 1; tile < count; tile++) {
    score(tile);
    mix(tile - 1);
    fetch(tile + STAGES - 2);
    await_products<1>();
    exponentiate(tile);
    await_products<0>();
    pin(mixed);
    pin(scores);
    EACH UNROLL for (int j = 0; j < 4; j++) mixed[i][j] *= kept[j / 2];
    round_weights();
  }
  pin(mixed);
  begin_products();
  mix(count - 1);
  UNROLL for (int turn = 0; turn < 4; turn++) raw[turn] = *(const uint4 *)(rows + query_row(turn) * (4 * WIDTH) + 3 * WIDTH);
  await_products<0>();
  pin(mixed);

  UNROLL for (int lower = 0; lower < 2; lower++) {
    const float factor = __fdividef(1, lane_sum<4>(sum[lower]));
    EACH *(unsigned *)(memory + SCRATCH + swizzled(first + lower * 8 + lane / 4, i) + lane % 4 * 4) =
        pack(mixed[i][lower * 2] * factor, mixed[i][lower * 2 + 1] * factor);
  }
  __syncwarp();
  UNROLL for (int turn = 0; turn < 4; turn++) {
    const int line = first + turn * 4 + lane / 8, at = blockIdx.x * QUERIES + line;
    Eight result = load((const half_t *)(memory + SCRATCH + swizzled(line, piece)));
    EACH result.at[i] *= sigmoid(widen(raw[turn]).at[i]);
    if (at < length) store(out + (sequence * length + at) * WIDTH + column, result);
  }
}
