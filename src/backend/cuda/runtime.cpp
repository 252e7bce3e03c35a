#include <cuda_runtime_api.h>

#include <optional>
#include <type_traits>

#include "backend/cuda/cuda.h"
#include "backend/cuda/launch.h"
#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise::cuda {
namespace {

using gpu::Queue;

Frontend& frontend() {
  // Never destroyed: it may hold objects of an interpreter that is gone by then.
  static auto* const calls = new Frontend;
  return *calls;
}

std::string architectures_text() {
  std::vector<std::string> names;
  for (const int number : compiled_architectures()) names.push_back(concat("sm_", number / 10));
  return join(names);
}

std::string runtime_text() {
  return concat(CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10);
}

std::string explain(cudaError_t status) {
  cudaGetLastError();  // Or the next launch would report it again.
  std::string text = concat(cudaGetErrorString(status), " (", cudaGetErrorName(status), ")");
  if (status == cudaErrorInsufficientDriver) {
    return concat("there is no NVIDIA driver, or none for CUDA ", runtime_text(),
                  ", which shardwise was built with: ", text);
  }
  if (status == cudaErrorNoKernelImageForDevice) {
    return concat(text, "; shardwise was built for ", architectures_text(),
                  ", so install it again with CUDAARCHS=native");
  }
  return text;
}

template <class Failure = Error>
void check(cudaError_t status, std::string_view call) {
  if (status != cudaSuccess) throw Failure(concat("CUDA: ", call, " failed: ", explain(status)));
}

/// For destructors. A failure that matters will show again at the next call.
void ignore(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
}

/// Makes a device the thread's current one for a while. The frontend shares that setting.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&before_), "cudaGetDevice");
    if (before_ != device_) check(cudaSetDevice(device_), "cudaSetDevice");
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (before_ != device_) ignore(cudaSetDevice(before_));
  }

 private:
  int device_;
  int before_ = 0;
};

/// It may be destroyed while a stream still has to reach it, or to wait for it.
class Event final : public gpu::Mark {
 public:
  explicit Event(cudaStream_t stream) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    event_.reset(event);
    check(cudaEventRecord(event, stream), "cudaEventRecord");
  }

  void wait() override { check(cudaEventSynchronize(event_.get()), "cudaEventSynchronize"); }

  void hold_up(cudaStream_t stream) const {
    check(cudaStreamWaitEvent(stream, event_.get(), cudaEventWaitDefault), "cudaStreamWaitEvent");
  }

 private:
  struct Destroy {
    void operator()(cudaEvent_t event) const { ignore(cudaEventDestroy(event)); }
  };

  std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Destroy> event_;
};

std::string device_name(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
  return concat(properties.name, " (sm_", properties.major, properties.minor, ")");
}

void free_in_stream_order(int device, void* memory) noexcept {
  try {
    const OnDevice current(device);
    ignore(cudaFreeAsync(memory, nullptr));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The device is lost, and its memory with it.
  }
}

void order_streams(int device, cudaStream_t later, cudaStream_t earlier) noexcept {
  try {
    const OnDevice current(device);
    Event(earlier).hold_up(later);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // A device that is lost runs nothing more.
  }
}

cudaStream_t frontend_stream(int device) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return frontend().stream ? reinterpret_cast<cudaStream_t>(frontend().stream(device)) : nullptr;
}

class CudaAccelerator final : public gpu::Accelerator {
 public:
  explicit CudaAccelerator(int device) : device_(device) {}
  CudaAccelerator(const CudaAccelerator&) = delete;
  CudaAccelerator& operator=(const CudaAccelerator&) = delete;

  ~CudaAccelerator() override {
    for (cudaStream_t stream : {download_, upload_}) {
      if (stream != nullptr) ignore(cudaStreamDestroy(stream));
    }
  }

  [[nodiscard]] std::string describe() const override {
    return concat("CUDA ", runtime_text(), ", GPU ", device_, ", ", device_name(device_));
  }

  std::shared_ptr<void> allocate(std::int64_t bytes) override {
    if (frontend().allocate) return allocate_in_frontend(bytes);
    const OnDevice current(device_);
    void* memory = nullptr;
    check(cudaMallocAsync(&memory, bytes, nullptr), concat("allocating ", bytes_text(bytes)));
    return {memory, [device = device_](void* taken) { free_in_stream_order(device, taken); }};
  }

  std::shared_ptr<void> allocate_pinned(std::int64_t bytes) override {
    const OnDevice current(device_);
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault),
          concat("pinning ", bytes_text(bytes)));
    return {memory, [](void* pinned) { ignore(cudaFreeHost(pinned)); }};
  }

  void launch(const gpu::Launch& launch) override {
    const OnDevice current(device_);
    check(launch_kernel(launch, stream_of(Queue::kWork)), "launching a kernel");
  }

  void transfer(Queue queue, void* to, const void* from, std::int64_t bytes) override {
    const OnDevice current(device_);
    const auto way = queue == Queue::kUpload ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    check(cudaMemcpyAsync(to, from, bytes, way, stream_of(queue)), "cudaMemcpyAsync");
  }

  void read(std::span<std::byte> to, const void* from) override {
    const OnDevice current(device_);
    cudaStream_t stream = stream_of(Queue::kWork);
    check(cudaMemcpyAsync(to.data(), from, to.size(), cudaMemcpyDeviceToHost, stream),
          "cudaMemcpyAsync");
    check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  }

  void follow(Queue later, Queue earlier) override {
    const OnDevice current(device_);
    Event(stream_of(earlier)).hold_up(stream_of(later));
  }

  std::unique_ptr<gpu::Mark> mark(Queue queue) override {
    const OnDevice current(device_);
    return std::make_unique<Event>(stream_of(queue));
  }

  void wait_for(gpu::Mark& mark) override {
    const OnDevice current(device_);
    dynamic_cast<Event&>(mark).hold_up(frontend_stream(device_));
  }

 private:
  /// The frontend reuses memory in the order of the stream that it was allocated on.
  std::shared_ptr<void> allocate_in_frontend(std::int64_t bytes) {
    const std::shared_ptr<void> memory = frontend().allocate(device_, bytes);
    return {memory.get(), [memory, device = device_, own = frontend_stream(device_),
                           work = work_](void* /*data*/) {
              if (*work && **work != own) order_streams(device, own, **work);
            }};
  }

  cudaStream_t stream_of(Queue queue) {
    if (queue == Queue::kWork) return callers_stream();
    cudaStream_t& stream = queue == Queue::kDownload ? download_ : upload_;
    // An ordinary stream would synchronise with the default one.
    if (stream == nullptr) {
      check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    }
    return stream;
  }

  /// kWork stays one sequence when the caller moves to another stream.
  cudaStream_t callers_stream() {
    cudaStream_t stream = frontend_stream(device_);
    if (*work_ && **work_ != stream) Event(**work_).hold_up(stream);
    *work_ = stream;
    return stream;
  }

  int device_;
  /// This is the stream that kWork was last on. Memory may outlive the accelerator, and shares it.
  std::shared_ptr<std::optional<cudaStream_t>> work_ =
      std::make_shared<std::optional<cudaStream_t>>();
  cudaStream_t download_ = nullptr;
  cudaStream_t upload_ = nullptr;
};

class CudaPlatform final : public gpu::Platform {
 public:
  [[nodiscard]] std::optional<int> device_of(const void* memory) const override {
    if (memory == nullptr) return std::nullopt;
    cudaPointerAttributes attributes{};
    check<InvalidInput>(cudaPointerGetAttributes(&attributes, memory), "looking up a tensor's GPU");
    if (attributes.type != cudaMemoryTypeDevice && attributes.type != cudaMemoryTypeManaged) {
      return std::nullopt;
    }
    return attributes.device;
  }

  [[nodiscard]] int current_device() const override {
    int device = 0;
    check<InvalidInput>(cudaGetDevice(&device), "cudaGetDevice");
    return device;
  }

  std::unique_ptr<gpu::Accelerator> open(int device) override {
    return std::make_unique<CudaAccelerator>(device);
  }
};

}  // namespace

void set_frontend(Frontend calls) { frontend() = std::move(calls); }

gpu::Platform& platform() {
  static CudaPlatform cuda;
  return cuda;
}

Support support() {
  Support found{.built = true, .architectures = architectures_text(), .runtime = runtime_text()};
  try {
    int count = 0;
    if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
      throw Error(explain(status));
    }
    for (int device = 0; device < count; ++device) found.devices.push_back(device_name(device));
  } catch (const Error& error) {
    found.problem = error.what();
  }
  return found;
}

}  // namespace shardwise::cuda
