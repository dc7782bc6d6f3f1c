// NVIDIA's GPUs, through a driver that is loaded at run time.
#include <dlfcn.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "accelerator/accelerator.hpp"
#include "accelerator/cuda_driver.hpp"
#include "accelerator/cuda_kernel.hpp"
#include "os/system.hpp"

namespace softub {
namespace cuda {
namespace {

constexpr const char* library_name = "libcuda.so.1";
// Smaller allocations share a block, and a handle to one of them maps all.
constexpr std::uint64_t block_size = 2 << 20;

std::atomic<const Calls*> loaded_library{nullptr};

const Calls& api() { return *loaded_library.load(std::memory_order_acquire); }

// Returns why it cannot be used, or nothing. `flags` may be RTLD_NOLOAD.
std::string load(int flags) {
  if (loaded_library.load(std::memory_order_acquire) != nullptr) return "";
  void* handle = dlopen(library_name, RTLD_NOW | flags);
  // dlerror() has no message for a library that is installed but not loaded.
  if (handle == nullptr && flags == RTLD_NOLOAD) return "it is not loaded";
  if (handle == nullptr) return std::string(dlerror()) + "; install NVIDIA's driver";
  auto library = std::make_unique<Calls>();
#define SOFTUB_FIND(name, ...)                                                   \
  library->name = reinterpret_cast<decltype(Calls::name)>(dlsym(handle, #name)); \
  if (library->name == nullptr)                                                  \
    return "the driver lacks " #name "; install one for CUDA 12 or later";
  SOFTUB_CUDA_CALLS(SOFTUB_FIND)
#undef SOFTUB_FIND
  void* batch = nullptr;
  if (library->cuGetProcAddress_v2("cuMemcpyBatchAsync", &batch, Calls::batch_version, 0,
                                   nullptr) == success) {
    library->cuMemcpyBatchAsync = reinterpret_cast<decltype(Calls::cuMemcpyBatchAsync)>(batch);
  }
  const Calls* none = nullptr;
  if (loaded_library.compare_exchange_strong(none, library.get())) std::ignore = library.release();
  return "";
}

std::string name_of(Result result) {
  const char* name = nullptr;
  api().cuGetErrorName(result, &name);
  return name != nullptr ? name : "error " + std::to_string(result);
}

class Gpu final : public Accelerator {
 public:
  // Makes its context current on this thread, for a while.
  class Scope {
   public:
    explicit Scope(Gpu& gpu) {
      gpu.check(api().cuCtxPushCurrent_v2(gpu.context()), "using its context");
      // Otherwise a wait or an allocation here would break a graph that any thread is capturing.
      api().cuThreadExchangeStreamCaptureMode(&mode_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      api().cuThreadExchangeStreamCaptureMode(&mode_);
      Handle popped = nullptr;
      api().cuCtxPopCurrent_v2(&popped);
    }

   private:
    int mode_ = capture_mode_relaxed;
  };

  explicit Gpu(std::uint32_t ordinal) : Accelerator(ordinal) {
    check(api().cuDeviceGet(&device_, static_cast<int>(ordinal)), "finding it");
    check(api().cuDeviceGetUuid_v2(uuid_.data(), device_), "asking for its UUID");
  }

  Uuid uuid() const override { return uuid_; }

  bool is_in_use() override {
    unsigned flags = 0;
    int active = 0;
    return api().cuDevicePrimaryCtxGetState(device_, &flags, &active) == success && active != 0;
  }

  std::pair<std::uint64_t, std::uint64_t> capacity() override {
    const Scope scope(*this);
    std::pair<std::size_t, std::size_t> bytes;
    check(api().cuMemGetInfo_v2(&bytes.first, &bytes.second), "asking for its free memory");
    return bytes;
  }

  std::byte* allocate(std::uint64_t size) override {
    const Scope scope(*this);
    const std::uint64_t whole = (size + block_size - 1) / block_size * block_size;
    Pointer memory = 0;
    const Result result = api().cuMemAlloc_v2(&memory, whole);
    if (result == out_of_memory) {
      throw AcceleratorError("cannot allocate " + std::to_string(size) + " bytes: " + name() +
                                 " has " + std::to_string(capacity().first) +
                                 " free; ask for less, or free some of its memory",
                             true);
    }
    check(result, "allocating memory");
    try {
      const std::unique_ptr<Stream> stream = make_stream(Stream::Use::staging);
      check(api().cuMemsetD8Async(memory, 0, whole, reinterpret_cast<Handle>(stream->handle())),
            "zeroing memory");
      stream->wait();
    } catch (const AcceleratorError&) {
      api().cuMemFree_v2(memory);
      throw;
    }
    return tagged(number, memory);
  }

  std::byte* allocate_pinned(std::uint64_t size) override {
    const Scope scope(*this);
    void* memory = nullptr;
    const Result result = api().cuMemHostAlloc(&memory, size, host_portable | host_mapped);
    if (result == out_of_memory) {
      throw AcceleratorError("cannot pin " + std::to_string(size) +
                                 " bytes of host memory for copies to and from " + name() +
                                 "; free some, or raise this process's memory limits",
                             true);
    }
    check(result, "allocating pinned memory");
    return static_cast<std::byte*>(memory);
  }

  bool pin(ByteSpan host, bool writable) override {
    const Scope scope(*this);
    const unsigned flags = host_portable | host_mapped | (writable ? 0 : host_read_only);
    return api().cuMemHostRegister_v2(host.data(), host.size(), flags) == success;
  }

  std::optional<Export> export_memory(ByteView memory) override {
    const Scope scope(*this);
    const Pointer address = untagged(memory.data());
    Pointer base = 0;
    std::size_t size = 0;
    IpcHandle handle{};
    if (api().cuMemGetAddressRange_v2(&base, &size, address) != success ||
        address + memory.size() > base + size ||
        api().cuIpcGetMemHandle(&handle, base) != success) {
      return {};
    }
    return Export{std::to_array(handle.bytes), address - base};
  }

  std::byte* map(const Export& exported) override {
    const Scope scope(*this);
    Pointer base = 0;
    const Result result = api().cuIpcOpenMemHandle_v2(
        &base, std::bit_cast<IpcHandle>(exported.handle), ipc_lazy_peer_access);
    return result == success ? tagged(number, base) : nullptr;
  }

  void free(std::byte* memory) noexcept override { undo(&Calls::cuMemFree_v2, untagged(memory)); }
  void free_pinned(std::byte* memory) noexcept override { undo(&Calls::cuMemFreeHost, memory); }
  void unpin(std::byte* host) noexcept override { undo(&Calls::cuMemHostUnregister, host); }
  void unmap(std::byte* allocation) noexcept override {
    undo(&Calls::cuIpcCloseMemHandle, untagged(allocation));
  }

  void wait_until_idle() noexcept override { undo(&Calls::cuCtxSynchronize); }
  std::unique_ptr<Stream> make_stream(Stream::Use use) override;
  std::unique_ptr<Event> mark(std::uintptr_t stream) override;

  // Within a Scope. Null if it cannot be had, as where the driver lacks its compiler.
  Handle copy_kernel() {
    std::call_once(kernel_loaded_, [&] {
      int reaches_host = 0;
      Handle module = nullptr;
      api().cuDeviceGetAttribute(&reaches_host, can_use_registered_host_pointers, device_);
      if (reaches_host != 0 && api().cuModuleLoadData(&module, copy_kernel_ptx) == success) {
        api().cuModuleGetFunction(&kernel_, module, copy_kernel_name);
      }
    });
    return kernel_;
  }

  void check(Result result, const char* action) const {
    if (result == success) return;
    const char* advice = result == out_of_memory ? "free some of its memory"
                         : result == invalid_handle
                             ? "check that the stream is this GPU's"
                             : "if a kernel has faulted, restart the process";
    throw AcceleratorError(
        name() + " failed while " + action + " (" + name_of(result) + "); " + advice,
        result == out_of_memory);
  }

  // It fails only where the context has gone, and with it whatever this would give back.
  template <typename Call, typename... Arguments>
  void undo(Call call, Arguments... arguments) noexcept {
    try {
      const Scope scope(*this);
      (api().*call)(arguments...);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
  }

 private:
  std::string name() const { return "cuda:" + std::to_string(number); }

  // The primary one, which CUDA's runtime and so every framework uses too.
  Handle context() {
    if (stamp_.inherited()) {
      throw AcceleratorError("CUDA does not work after fork(); start processes by 'spawn'");
    }
    if (Handle known = context_.load(std::memory_order_acquire)) return known;
    Handle retained = nullptr;
    check(api().cuDevicePrimaryCtxRetain(&retained, device_), "making its context");
    return context_ = retained;
  }

  ForkStamp stamp_;
  int device_ = 0;
  Uuid uuid_{};
  std::atomic<Handle> context_{nullptr};
  std::once_flag kernel_loaded_;
  Handle kernel_ = nullptr;
};

class GpuEvent final : public Event {
 public:
  GpuEvent(Gpu& gpu, Handle stream) : gpu_(gpu) {
    const Gpu::Scope scope(gpu_);
    gpu_.check(api().cuEventCreate(&event_, event_disable_timing), "making an event");
    const Result result = api().cuEventRecord(event_, stream);
    if (result != success) api().cuEventDestroy_v2(event_);
    gpu_.check(result, "recording an event");
  }
  ~GpuEvent() override { gpu_.undo(&Calls::cuEventDestroy_v2, event_); }

  bool has_passed() override {
    const Gpu::Scope scope(gpu_);
    const Result result = api().cuEventQuery(event_);
    if (result != not_ready) gpu_.check(result, "running a stream's work");
    return result == success;
  }

  void wait() override {
    const Gpu::Scope scope(gpu_);
    gpu_.check(api().cuEventSynchronize(event_), "copying");
  }

 private:
  Gpu& gpu_;
  Handle event_ = nullptr;
};

class GpuStream final : public Stream {
 public:
  GpuStream(Gpu& gpu, Use use) : gpu_(gpu), use_(use) {
    const Gpu::Scope scope(gpu_);
    gpu_.check(api().cuStreamCreateWithPriority(&stream_, stream_non_blocking, top_priority),
               "making a stream");
  }
  ~GpuStream() override { gpu_.undo(&Calls::cuStreamDestroy_v2, stream_); }

  std::unique_ptr<Event> mark() override { return std::make_unique<GpuEvent>(gpu_, stream_); }
  std::uintptr_t handle() const override { return reinterpret_cast<std::uintptr_t>(stream_); }

  void wait() override {
    const Gpu::Scope scope(gpu_);
    gpu_.check(api().cuStreamSynchronize(stream_), "copying");
  }

 private:
  void start(std::span<const Copy> copies) override {
    const Gpu::Scope scope(gpu_);
    if (use_ == Use::bulk && launch(copies)) return;
    const bool together = copies.size() > 1 && api().cuMemcpyBatchAsync != nullptr;
    if (const Result result = together ? start_batch(copies) : invalid_value;
        result != invalid_value) {
      return gpu_.check(result, "copying");
    }
    for (const auto& [to, from, size] : copies) start_one(untagged(to), untagged(from), size);
  }

  // False if the driver's own copies would be as quick, or a kernel could not reach them.
  bool launch(std::span<const Copy> copies) {
    static_assert(CopyList::capacity == copies_per_start);
    constexpr unsigned threads = 256;
    // To or from the host, the driver's copies leave the GPU's cores to the program.
    const bool within = on_accelerator(copies.front().to) && on_accelerator(copies.front().from);
    if (copies.size() < (within ? 2 : 64)) return false;
    CopyList list;
    std::uint64_t total = 0;
    std::uint64_t longest = 0;
    for (std::size_t i = 0; i < copies.size(); ++i) {
      const auto& [to, from, size] = copies[i];
      if (!is_near(to) || !is_near(from) || size > UINT32_MAX) return false;
      list.to[i] = untagged(to);
      list.from[i] = untagged(from);
      list.sizes[i] = size;
      total += size;
      longest = std::max(longest, size);
    }
    if (total / copies.size() >= (within ? 16 << 20 : 64 << 10)) return false;
    const Handle kernel = gpu_.copy_kernel();
    if (kernel == nullptr) return false;
    const std::uint64_t per_block = within ? 8 << 10 : 32 << 10;
    const unsigned blocks = std::clamp<std::uint64_t>(longest / per_block, 1, 256);
    void* parameter = &list;
    gpu_.check(api().cuLaunchKernel(kernel, copies.size(), blocks, 1, threads, 1, 1, 0, stream_,
                                    &parameter, nullptr),
               "copying");
    return true;
  }

  bool is_near(const std::byte* memory) const {
    return !on_accelerator(memory) || accelerator_number(memory) == gpu_.number;
  }

  // The driver refuses a copy that goes on from one allocation into its neighbour.
  void start_one(Pointer to, Pointer from, std::uint64_t size) {
    for (std::uint64_t length = size; size != 0; length = size) {
      Result result = api().cuMemcpyAsync(to, from, size, stream_);
      if (result == invalid_value) {
        for (const Pointer end : {to, from}) {
          const Placement place = find_placement(end);
          if (place.size != 0) length = std::min(length, place.start + place.size - end);
        }
        result = api().cuMemcpyAsync(to, from, length, stream_);
      }
      gpu_.check(result, "copying");
      to += length;
      from += length;
      size -= length;
    }
  }

  Result start_batch(std::span<const Copy> copies) {
    const std::size_t count = copies.size();
    columns_.resize(3 * count);
    std::uint64_t* const to = columns_.data();
    for (std::size_t i = 0; i < count; ++i) {
      to[i] = untagged(copies[i].to);
      to[count + i] = untagged(copies[i].from);
      to[2 * count + i] = copies[i].size;
    }
    CopyAttributes attributes{.source_access_order = access_in_stream_order};
    std::size_t first = 0;
    std::size_t failed = 0;
    return api().cuMemcpyBatchAsync(to, to + count, to + 2 * count, count, &attributes, &first, 1,
                                    &failed, stream_);
  }

  Gpu& gpu_;
  const Use use_;
  Handle stream_ = nullptr;
  std::vector<std::uint64_t> columns_;
};

std::unique_ptr<Stream> Gpu::make_stream(Stream::Use use) {
  return std::make_unique<GpuStream>(*this, use);
}

std::unique_ptr<Event> Gpu::mark(std::uintptr_t stream) {
  const Scope scope(*this);
  auto* const handle = reinterpret_cast<Handle>(stream);
  int capturing = 0;
  const Result asked = api().cuStreamIsCapturing(handle, &capturing);
  if (capturing != 0 || asked == capture_implicit) {
    throw AcceleratorError("the stream of " + name() +
                           " is capturing a graph, which cannot hold softub's calls; make them "
                           "before or after the capture");
  }
  const Result result = api().cuStreamQuery(handle);
  if (result == not_ready) return std::make_unique<GpuEvent>(*this, handle);
  check(result, "running a stream's work");
  return nullptr;
}

std::array<std::atomic<Gpu*>, max_accelerators> known_gpus{};

}  // namespace
}  // namespace cuda

std::uint32_t accelerator_count() {
  if (const std::string problem = cuda::load(0); !problem.empty()) {
    throw AcceleratorError("cannot use a GPU: " + problem);
  }
  int count = 0;
  cuda::Result result = cuda::api().cuInit(0);
  if (result == cuda::success) result = cuda::api().cuDeviceGetCount(&count);
  if (result != cuda::success) {
    throw AcceleratorError("cannot use a GPU: its driver says " + cuda::name_of(result) +
                           "; check `nvidia-smi` and CUDA_VISIBLE_DEVICES");
  }
  return std::min<std::uint32_t>(count, max_accelerators);
}

Accelerator& accelerator(std::uint32_t number) {
  if (number < max_accelerators) {
    if (cuda::Gpu* known = cuda::known_gpus[number].load()) return *known;
  }
  if (const std::uint32_t count = accelerator_count(); number >= count) {
    throw AcceleratorError("there is no cuda:" + std::to_string(number) +
                           ", since this process sees " + std::to_string(count) +
                           " GPUs; check `nvidia-smi` and CUDA_VISIBLE_DEVICES");
  }
  auto gpu = std::make_unique<cuda::Gpu>(number);
  cuda::Gpu* first = nullptr;
  return cuda::known_gpus[number].compare_exchange_strong(first, gpu.get()) ? *gpu.release()
                                                                            : *first;
}

bool accelerators_are_started() {
  int count = 0;
  return cuda::load(RTLD_NOLOAD).empty() && cuda::api().cuDeviceGetCount(&count) == cuda::success;
}

Placement find_placement(std::uint64_t address) {
  using namespace cuda;
  if (!load(RTLD_NOLOAD).empty()) return {};
  unsigned type = 0;
  unsigned managed = 0;
  int ordinal = 0;
  Placement found;
  std::array attributes{memory_type, is_managed, device_ordinal, range_start, range_size};
  std::array<void*, 5> values{&type, &managed, &ordinal, &found.start, &found.size};
  if (api().cuPointerGetAttributes(5, attributes.data(), values.data(), address) != success ||
      type == 0 || ordinal < 0) {
    return {};
  }
  found.number = ordinal;
  found.kind = type == host_memory && managed == 0 ? Placement::pinned : Placement::accelerator;
  if (found.kind == Placement::pinned) return found;
  // That range is what was reserved, of which only a part may be mapped.
  const Gpu::Scope scope(static_cast<Gpu&>(accelerator(found.number)));
  const Result result = api().cuMemGetAddressRange_v2(&found.start, &found.size, address);
  return result == success ? found : Placement{};
}

}  // namespace softub
