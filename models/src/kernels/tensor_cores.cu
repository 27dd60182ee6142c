// Products on tensor cores. A warp holds 16 rows of a result, in pieces of eight columns, and a
// thread holds two neighbouring values in each of two rows that are eight apart.
//
// In shared memory a line is 64 values, whose 16-byte pieces are swizzled as Hopper's products expect.
#define LINE_BYTES 128

__device__ inline unsigned swizzled(int line, int piece) { return line * LINE_BYTES + ((piece ^ line) & 7) * 16; }

__device__ inline void multiply_add(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF_NAME "." HALF_NAME ".f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Two such products, over 32 values of which each lane holds eight in a row. `upper` is the first
// eight rows, and `right` a column.
__device__ inline void multiply_chunk(float (&sum)[4], uint4 upper, uint4 lower, uint4 right) {
  multiply_add(sum, {upper.x, lower.x, upper.y, lower.y}, right.x, right.y);
  multiply_add(sum, {upper.z, lower.z, upper.w, lower.w}, right.z, right.w);
}

#define LOAD_MATRICES(variant, into, address)                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" variant ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(into[0]), "=r"(into[1]), "=r"(into[2]), "=r"(into[3]) : "r"(address) : "memory")

// Copies zeros unless `is_there`.
__device__ inline void copy_async(unsigned to, const half_t *from, bool is_there) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(is_there ? 16 : 0) : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;"); }

// The whole block waits until all but the last PENDING groups of copies have come.
template <int PENDING> __device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#if HAS_WARPGROUPS
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  __syncthreads();
}

#define FOUR(sum, piece) "+f"(sum[piece][0]), "+f"(sum[piece][1]), "+f"(sum[piece][2]), "+f"(sum[piece][3])

// sum (16 × 64) is, or with `adds` gains, left (16 × 16) times a matrix in 64 lines from `lines`.
// Each line is a column, from its value 16 × step. With IS_ROWS the rows are lines, from line 16 × step.
// On Hopper four warps do this together, and it is done only after `await_products`.
template <bool IS_ROWS>
__device__ inline void multiply(float (&sum)[8][4], const unsigned (&left)[4], unsigned lines, int step, bool adds) {
#if HAS_WARPGROUPS
  const unsigned start = lines + step * (IS_ROWS ? 16 * LINE_BYTES : 32);
  // The address, the 1,024 bytes from one group of eight lines to the next, and the swizzle.
  const unsigned long long descriptor = start / 16 | 64ull << 16 | 64ull << 32 | 1ull << 62;
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, %37, 0;"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF_NAME "." HALF_NAME
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
               "%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, adds, 1, 1, %38;}"
               : FOUR(sum, 0), FOUR(sum, 1), FOUR(sum, 2), FOUR(sum, 3), FOUR(sum, 4), FOUR(sum, 5), FOUR(sum, 6), FOUR(sum, 7)
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(descriptor), "r"((int)adds), "n"((int)IS_ROWS));
#else
  const int lane = threadIdx.x % 32;
  UNROLL for (int pair = 0; pair < 4; pair++) {
    unsigned right[4];
    if (IS_ROWS) LOAD_MATRICES(".trans", right, lines + swizzled(step * 16 + lane % 16, pair * 2 + lane / 16));
    else LOAD_MATRICES("", right, lines + swizzled(pair * 16 + lane / 16 * 8 + lane % 8, step * 2 + lane / 8 % 2));
    UNROLL for (int side = 0; side < 2; side++) {
      UNROLL for (int i = 0; i < 4; i++) if (!adds) sum[pair * 2 + side][i] = 0;
      multiply_add(sum[pair * 2 + side], left, right[side * 2], right[side * 2 + 1]);
    }
  }
#endif
}

#if HAS_WARPGROUPS
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> __device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
#else
__device__ inline void begin_products() {}
__device__ inline void commit_products() {}
template <int PENDING> __device__ inline void await_products() {}
#endif

// Keeps the compiler from moving work on a sum across the start or the end of its product.
template <int PIECES> __device__ inline void pin(float (&sum)[PIECES][4]) {
  UNROLL for (int piece = 0; piece < PIECES; piece++) asm volatile("" : FOUR(sum, piece)::"memory");
}
