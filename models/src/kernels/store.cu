// Where a token's query, key and value go. An entry of the cache is a token's keys and then its
// values, and a sequence's entries start at its base. With a WINDOW they wrap round after `ring`.
#define QUERY_WIDTH (HEADS * PITCH)
#define KEY_WIDTH (KEY_HEADS * PITCH)

__device__ inline number entry_at(number base, int position, int ring) {
  return (base + (WINDOW ? position % ring : position)) * (2 * KEY_WIDTH);
}

// For two neighbouring columns of the product that gives all three.
struct Destination {
  unsigned *address;
  float2 turn;

  __device__ void take(float a, float b) const { *address = pack(a * turn.x - b * turn.y, a * turn.y + b * turn.x); }
};

// Bases and positions are settled long before, so this needn't wait for the kernel's inputs.
__device__ inline Destination destination(half_t *queries, half_t *cache, const number *bases, const number *positions,
                                          const float *turns, int ring, number token, int column) {
  const int position = positions[token];
  half_t *to = column < QUERY_WIDTH ? queries + token * QUERY_WIDTH + column
                                    : cache + entry_at(bases[token], position, ring) + column - QUERY_WIDTH;
  const bool rotates = column < QUERY_WIDTH + KEY_WIDTH;
  return {(unsigned *)to, *(const float2 *)(turns + (rotates ? position * PITCH : 0) + column % PITCH)};
}
