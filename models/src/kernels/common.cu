// Half-precision values, eight to a 16-byte access. IS_BF16 says which kind they are.
typedef unsigned short half_t;
typedef long long number;

#define UNROLL _Pragma("unroll")
#define EACH UNROLL for (int i = 0; i < 8; i++)
#define MINUS_INFINITY __int_as_float(0xff800000)

#if IS_BF16
#define HALF_NAME "bf16"
__device__ inline float2 unpack(unsigned pair) {
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}
#else
#define HALF_NAME "f16"
__device__ inline float2 unpack(unsigned pair) {
  float2 values;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
}
#endif

__device__ inline unsigned pack(float low, float high) {
  unsigned pair;
  asm("cvt.rn." HALF_NAME "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Since Hopper, a kernel may start while the one before it runs, and fetch its weights meanwhile.
// Every thread must call this before it touches anything else, or returns.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// For threads that have slow work to do first. It is no substitute for the wait.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Eight {
  float at[8];
};

__device__ inline Eight widen(uint4 raw) {
  float2 a = unpack(raw.x), b = unpack(raw.y), c = unpack(raw.z), d = unpack(raw.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

__device__ inline Eight load(const half_t *from) { return widen(*(const uint4 *)from); }

__device__ inline Eight load(const float *from) {
  float4 low = *(const float4 *)from, high = *(const float4 *)(from + 4);
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

__device__ inline void store(half_t *to, const Eight &values) {
  const float *at = values.at;
  *(uint4 *)to = make_uint4(pack(at[0], at[1]), pack(at[2], at[3]), pack(at[4], at[5]), pack(at[6], at[7]));
}

__device__ inline void store(float *to, const Eight &values) {
  const float *at = values.at;
  *(float4 *)to = make_float4(at[0], at[1], at[2], at[3]), *(float4 *)(to + 4) = make_float4(at[4], at[5], at[6], at[7]);
}

__device__ inline float dot(const Eight &a, const Eight &b) {
  float sum = 0;
  UNROLL for (int i = 0; i < 8; i++) sum += a.at[i] * b.at[i];
  return sum;
}

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + power_of_two(x * -1.44269504f)); }

__device__ inline float snake(float x, float alpha, float inverse) {
  float wave = __sinf(alpha * x);
  return x + wave * wave * inverse;
}

// With erf as in Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 and cheaper than erff.
__device__ inline float gelu(float x) {
  float size = fabsf(x), t = __fdividef(1, 1 + 0.23164189f * size);
  float series = t * (0.1274148f + t * (-0.14224837f + t * (0.7107069f + t * (-0.72657603f + t * 0.5307027f))));
  return fmaxf(x, 0) - size * series * power_of_two(x * x * -0.72134752f);
}

// The form that is written with tanh.
__device__ inline float tanh_gelu(float x) { return x * sigmoid(x * (1.59576912f + 0.07135482f * x * x)); }

// Over each aligned group of LANES lanes, all of which must be in `mask`.
template <int LANES> __device__ inline float lane_sum(float value, unsigned mask = ~0u) {
  UNROLL for (int gap = LANES / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(mask, value, gap);
  return value;
}

template <int LANES> __device__ inline float lane_max(float value) {
  UNROLL for (int gap = LANES / 2; gap > 0; gap /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, gap));
  return value;
}
