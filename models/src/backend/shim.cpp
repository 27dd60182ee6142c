// What tch lacks of CUDA. Each function returns null, or an error that lasts until the next call.
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#ifdef WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/_addmm_activation.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <nvrtc.h>

template <class Work> static const char *guarded(Work work) {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception &error) {
    message = error.what();
    return message.c_str();
  }
}
#define GUARDED(...) { return guarded([&] { __VA_ARGS__ }); }
#else
#define GUARDED(...) { return "this libtorch has no CUDA"; }
#endif

extern "C" {

const char *shim_use_new_stream(int device) GUARDED(
  c10::cuda::set_device(device);
  c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool(false, device));
)

const char *shim_record_event(void **event, bool is_timed) GUARDED(
  C10_CUDA_CHECK(cudaEventCreateWithFlags(reinterpret_cast<cudaEvent_t *>(event), is_timed ? 0 : cudaEventDisableTiming));
  C10_CUDA_CHECK(cudaEventRecord(static_cast<cudaEvent_t>(*event), c10::cuda::getCurrentCUDAStream()));
)

const char *shim_await_event(void *event) GUARDED(
  C10_CUDA_CHECK(cudaEventSynchronize(static_cast<cudaEvent_t>(event)));
)

const char *shim_time_events(void *start, void *end, float *milliseconds) GUARDED(
  C10_CUDA_CHECK(cudaEventElapsedTime(milliseconds, static_cast<cudaEvent_t>(start), static_cast<cudaEvent_t>(end)));
)

const char *shim_free_event(void *event) GUARDED(
  C10_CUDA_CHECK(cudaEventDestroy(static_cast<cudaEvent_t>(event)));
)

const char *shim_describe(int device, int *capability, int *processors, size_t *free_bytes) GUARDED(
  c10::cuda::CUDAGuard guard(device);
  cudaDeviceProp properties;
  size_t total_bytes;
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
  C10_CUDA_CHECK(cudaMemGetInfo(free_bytes, &total_bytes));
  *capability = 10 * properties.major + properties.minor;
  *processors = properties.multiProcessorCount;
)

const char *shim_bytes_per_s(int device, double *rate) GUARDED(
  int kilohertz = 0;
  int bits = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device));
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, device));
  *rate = 2e3 * kilohertz * bits / 8;
)

const char *shim_peak_bytes(int device, bool resets, int64_t *bytes) GUARDED(
  *bytes = c10::cuda::CUDACachingAllocator::getDeviceStats(device).allocated_bytes[0].peak;
  if (resets) c10::cuda::CUDACachingAllocator::resetPeakStats(device);
)

const char *shim_leave_no_gaps() GUARDED(
  c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
)

// tch's own binding of this passes its flag as another parameter, and so gives a ReLU.
const char *shim_linear_gelu(void *out, const void *input, const void *weight, const void *bias) GUARDED(
  auto tensor = [](const void *address) { return *static_cast<const at::Tensor *>(address); };
  at::_addmm_activation_out(*static_cast<at::Tensor *>(out), tensor(bias), tensor(input), tensor(weight).t(), 1, 1, true);
)

const char *shim_begin_graph(void **graph) GUARDED(
  auto made = new at::cuda::CUDAGraph();
  *graph = made;
  made->capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
)

const char *shim_end_graph(void *graph) GUARDED(
  static_cast<at::cuda::CUDAGraph *>(graph)->capture_end();
)

const char *shim_replay_graph(void *graph) GUARDED(
  static_cast<at::cuda::CUDAGraph *>(graph)->replay();
)

const char *shim_free_graph(void *graph) GUARDED(
  delete static_cast<at::cuda::CUDAGraph *>(graph);
)

// With no `kernel` it only compiles, which needs no GPU.
const char *shim_compile(const char *source, const char *name, int capability, int shared_bytes,
                         void **kernel) GUARDED(
  nvrtcProgram program;
  if (nvrtcCreateProgram(&program, source, name, 0, nullptr, nullptr) != NVRTC_SUCCESS)
    throw std::runtime_error("NVRTC did not start");
  // Hopper's own products need the suffix.
  std::string target = "-arch=sm_" + std::to_string(capability) + (capability == 90 ? "a" : ""), output;
  const char *option = target.c_str();
  bool compiled = nvrtcCompileProgram(program, 1, &option) == NVRTC_SUCCESS;
  size_t size = 0;
  (compiled ? nvrtcGetCUBINSize : nvrtcGetProgramLogSize)(program, &size);
  output.resize(size);
  (compiled ? nvrtcGetCUBIN : nvrtcGetProgramLog)(program, output.data());
  nvrtcDestroyProgram(&program);
  if (!compiled) throw std::runtime_error(output);
  if (!kernel) return;
  cudaLibrary_t library;
  C10_CUDA_CHECK(cudaLibraryLoadData(&library, output.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  C10_CUDA_CHECK(cudaLibraryGetKernel(reinterpret_cast<cudaKernel_t *>(kernel), library, name));
  if (!shared_bytes) return;
  // Launches may differ in what they take. Kernels share a processor only if they split its memory alike.
  int most = 0;
  cudaFuncAttributes own;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, c10::cuda::current_device()));
  C10_CUDA_CHECK(cudaFuncGetAttributes(&own, *kernel));
  C10_CUDA_CHECK(cudaFuncSetAttribute(*kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most - own.sharedSizeBytes));
  C10_CUDA_CHECK(cudaFuncSetAttribute(*kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100));
)

const char *shim_launch(const void *kernel, const uint32_t *grid, uint32_t threads, int shared_bytes,
                        bool starts_early, void **arguments) GUARDED(
  cudaLaunchAttribute early = {};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t launch = {dim3(grid[0], grid[1], grid[2]), dim3(threads), size_t(shared_bytes),
                               c10::cuda::getCurrentCUDAStream(), &early, starts_early};
  C10_CUDA_CHECK(cudaLaunchKernelExC(&launch, kernel, arguments));
)
}
