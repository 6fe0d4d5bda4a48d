#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <vector>

#include "memory/cuda/api.h"
#include "towline/options.h"

namespace towline::cuda {
namespace {

// Producers that are slower than this many others then share a stream, and so wait for each other.
constexpr std::size_t kMostSpareStreams = 32;

CUstream handle_of(Stream stream) { return reinterpret_cast<CUstream>(stream.handle); }

std::uintptr_t number_of(CUstream stream) { return reinterpret_cast<std::uintptr_t>(stream); }

class RecordedEvent final : public Event {
 public:
  RecordedEvent(CUcontext context, CUstream stream) : context_(context) {
    const Scope scope(context);
    check(api().cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING), "cannot create a CUDA event");
    guard_ = guard(context, [event = event_] { api().cuEventDestroy(event); });
    check(api().cuEventRecord(event_, stream), "cannot record an event on the tensor's stream");
  }

  bool has_fired() const override {
    const Scope scope(context_);
    const CUresult result = api().cuEventQuery(event_);
    if (result != CUDA_ERROR_NOT_READY) check(result, "earlier work on the GPU failed");
    return result == CUDA_SUCCESS;
  }

 private:
  CUcontext context_;
  CUevent event_ = nullptr;
  std::shared_ptr<void> guard_;
};

class LoadedDriver final : public Driver {
 public:
  LoadedDriver() : gpus_(start()) {}

  bool is_inherited() const { return generation_ != fork_generation(); }

  std::optional<int> device_in_use() override {
    CUdevice current = 0;
    const bool has_context = api().cuCtxGetDevice(&current) == CUDA_SUCCESS;
    for (int device = 0; device < std::ssize(gpus_); ++device) {
      unsigned flags = 0;
      int active = 0;
      api().cuDevicePrimaryCtxGetState(handle(device), &flags, &active);
      if (has_context ? current == handle(device) : active != 0) return device;
    }
    return std::nullopt;
  }

  // A range may span several allocations, as torch's expandable segments do.
  std::optional<int> device_of(Range range) override {
    const std::optional<int> device = owner_of(range.offset);
    if (!device || range.end() < range.offset) return std::nullopt;
    const Scope scope(context(*device));
    for (std::uint64_t at = range.offset; at < range.end();) {
      const std::optional<Range> allocation = allocation_at(at);
      if (!allocation || owner_of(at) != device) return std::nullopt;
      at = allocation->end();
    }
    return device;
  }

  std::string bus_id(int device) override {
    std::array<char, 32> text{};
    check(api().cuDeviceGetPCIBusId(text.data(), text.size(), handle(device)), "cannot locate the GPU");
    return fold(text.data());
  }

  Allocation allocate(int device, std::uint64_t bytes) override {
    const Scope scope(context(device));
    CUdeviceptr address = 0;
    check(api().cuMemAlloc(&address, bytes), cat("cannot allocate ", format_size(bytes), " on cuda:", device),
          "lower pool (TOWLINE_POOL), or leave more of the GPU's memory free", Reason::kTooLarge);
    return {{address, bytes}, guard(context(device), [address] { api().cuMemFree(address); })};
  }

  char* allocate_pinned(int device, std::uint64_t bytes) override {
    const Scope scope(context(device));
    void* memory = nullptr;
    check(api().cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
          "cannot allocate pinned memory");
    return static_cast<char*>(memory);
  }

  std::shared_ptr<void> pin(int device, Range range) override {
    if (attribute(device, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) == 0) {
      fail(Code::kUnavailable, "cuda:", device, " cannot address pinned memory as the host does");
    }
    const Scope scope(context(device));
    void* memory = reinterpret_cast<void*>(range.offset);
    check(api().cuMemHostRegister(memory, range.length,
                                  CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
          cat("cannot pin ", format_size(range.length)), "lower pool (TOWLINE_POOL)");
    return guard(context(device), [memory] { api().cuMemHostUnregister(memory); });
  }

  bool is_capturing(Stream stream) override {
    CUcontext owner = context_of(stream);
    if (owner == nullptr) return false;
    const Scope scope(owner);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult result = api().cuStreamIsCapturing(handle_of(stream), &status);
    // The default stream answers so while a stream that it would wait for is capturing.
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
    check(result, "cannot use the tensor's stream");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  std::unique_ptr<Event> record(Stream stream) override {
    CUcontext owner = context_of(stream);
    return owner == nullptr ? nullptr : std::make_unique<RecordedEvent>(owner, handle_of(stream));
  }

  std::uintptr_t spare_stream(int device) override {
    const Scope scope(context(device));
    Gpu& gpu = at(device);
    const std::lock_guard lock(gpu.mutex);
    // A producer may have drawn one into its graph capture, which even a query would ruin.
    CUstream busy = nullptr;
    for (std::size_t tried = 0; tried < gpu.spares.size(); ++tried) {
      CUstream stream = gpu.spares[gpu.next_spare++ % gpu.spares.size()];
      if (is_capturing({number_of(stream)})) continue;
      if (api().cuStreamQuery(stream) == CUDA_SUCCESS) return number_of(stream);
      busy = stream;
    }
    ++gpu.next_spare;
    const bool shares = busy != nullptr && gpu.spares.size() >= kMostSpareStreams;
    return number_of(shares ? busy : gpu.spares.emplace_back(create_stream()));
  }

  std::unique_ptr<CopyStream> copy_stream(int device) override {
    const Scope scope(context(device));
    return create_copy_stream(context(device), kernel(device),
                              allocate(device, CopyStream::kMostMoves * sizeof(Move)));
  }

  IpcHandle export_memory(int device, Range range) override {
    constexpr std::string_view kCure =
        "only memory from cudaMalloc can be, so turn off torch's expandable_segments and cudaMallocAsync";
    const std::string failure = cat(describe(range), " on cuda:", device, " cannot be exported");
    const Scope scope(context(device));
    const std::optional<Range> allocation = allocation_at(range.offset);
    if (!allocation || !allocation->contains(range)) {
      fail(Code::kUnavailable, failure, ": they are not one allocation; ", kCure);
    }
    CUipcMemHandle exported{};
    check(api().cuIpcGetMemHandle(&exported, allocation->offset), failure, kCure);
    return {{exported.reserved, sizeof exported.reserved}, allocation->offset};
  }

  Allocation import_memory(int device, const std::string& handle) override {
    CUipcMemHandle exported{};
    if (handle.size() != sizeof exported.reserved) fail(Code::kRefused, "a CUDA IPC handle is malformed");
    std::memcpy(exported.reserved, handle.data(), handle.size());
    const Scope scope(context(device));
    CUdeviceptr address = 0;
    check(api().cuIpcOpenMemHandle(&address, exported, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
          cat("cuda:", device, " cannot map the peer's GPU memory"),
          "the peer must be another process in the same IPC namespace, on a GPU that this one has peer "
          "access to");
    auto owner = guard(context(device), [address] { api().cuIpcCloseMemHandle(address); });
    const std::optional<Range> mapped = allocation_at(address);
    if (!mapped) fail(Code::kUnavailable, "the size of the peer's GPU memory is unknown");
    return {{address, mapped->end() - address}, std::move(owner)};
  }

  Fd share_with_nic(int device, Range addresses, Range pages) override {
    const Scope scope(context(device));
    // Or a synchronous cudaMemcpy could return before a NIC can see its bytes. Some memory has no such flag.
    const unsigned on = 1;
    api().cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, addresses.offset);
    int file = -1;
    const bool made =
        attribute(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0 &&
        api().cuMemGetHandleForAddressRange(&file, pages.offset, pages.length,
                                            CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0) == CUDA_SUCCESS;
    return Fd(made ? file : -1);
  }

  void flush_nic_writes(int device) override {
    const auto options =
        static_cast<unsigned>(attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS));
    if ((options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) == 0) return;
    const Scope scope(context(device));
    check(api().cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                           CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES),
          "cannot flush the NIC's writes to the GPU");
  }

 private:
  struct Gpu {
    std::mutex mutex;
    std::atomic<CUcontext> context = nullptr;
    std::mutex loading;
    CUfunction kernel = nullptr;
    std::vector<CUstream> spares;
    std::size_t next_spare = 0;
  };

  static std::size_t start() {
    int count = 0;
    check(api().cuInit(0), "cannot start CUDA",
          "check nvidia-smi and CUDA_VISIBLE_DEVICES; a forked child cannot use its parent's CUDA");
    check(api().cuDeviceGetCount(&count), "cannot count the GPUs");
    close_scopes_at_exit();
    return static_cast<std::size_t>(count);
  }

  static std::optional<int> owner_of(std::uint64_t address) {
    std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0;
    int device = 0;
    std::array<void*, 2> answers{&type, &device};
    const CUresult result = api().cuPointerGetAttributes(asked.size(), asked.data(), answers.data(), address);
    return result == CUDA_SUCCESS && type == CU_MEMORYTYPE_DEVICE ? std::optional(device) : std::nullopt;
  }

  static std::optional<Range> allocation_at(std::uint64_t address) {
    CUdeviceptr base = 0;
    std::size_t bytes = 0;
    if (api().cuMemGetAddressRange(&base, &bytes, address) != CUDA_SUCCESS || base + bytes <= address)
      return {};
    return Range{base, bytes};
  }

  Gpu& at(int device) {
    if (device < 0 || device >= std::ssize(gpus_)) {
      fail(Code::kUnavailable, "there is no cuda:", device, ": this process sees ", gpus_.size(),
           " GPU(s); check CUDA_VISIBLE_DEVICES");
    }
    return gpus_[static_cast<std::size_t>(device)];
  }

  CUdevice handle(int device) {
    at(device);
    CUdevice found = 0;
    check(api().cuDeviceGet(&found, device), "cannot find the GPU");
    return found;
  }

  // Zero also where the driver does not know the attribute.
  int attribute(int device, CUdevice_attribute which) {
    int value = 0;
    return api().cuDeviceGetAttribute(&value, which, handle(device)) == CUDA_SUCCESS ? value : 0;
  }

  CUcontext context(int device) {
    Gpu& gpu = at(device);
    if (gpu.context != nullptr) return gpu.context;
    const std::lock_guard lock(gpu.mutex);
    CUcontext retained = gpu.context;
    if (retained == nullptr) {
      check(api().cuDevicePrimaryCtxRetain(&retained, handle(device)), cat("cannot use cuda:", device));
    }
    return gpu.context = retained;
  }

  // An event must belong to the context of its stream. Each context has default streams of its own.
  CUcontext context_of(Stream stream) {
    const bool is_default = stream.handle <= Stream::kPerThread;
    if (is_default && stream.device != kHost) return context(stream.device);
    CUcontext owner = nullptr;
    check(is_default ? api().cuCtxGetCurrent(&owner) : api().cuStreamGetCtx(handle_of(stream), &owner),
          "cannot use the stream");
    // A thread that has yet to call CUDA has no context, but the runtime would give it one.
    const std::optional<int> device = owner == nullptr ? device_in_use() : std::nullopt;
    return device ? context(*device) : owner;
  }

  CUfunction kernel(int device) {
    Gpu& gpu = at(device);
    const std::lock_guard lock(gpu.loading);
    if (gpu.kernel == nullptr) gpu.kernel = load_kernel();
    return gpu.kernel;
  }

  const unsigned generation_ = fork_generation();
  std::vector<Gpu> gpus_;
};

}  // namespace

Driver& driver() {
  static auto* const loaded = new LoadedDriver;  // Threads may outlive statics.
  if (loaded->is_inherited()) {
    fail(Code::kUnavailable, "a forked child cannot use its parent's CUDA; start it with \"spawn\"");
  }
  return *loaded;
}

Driver* started_driver() {
  Driver* started = nullptr;
  attempt([&] {
    int count = 0;
    if (Library::is_loaded(Api::kLibrary) && api().cuDeviceGetCount(&count) == CUDA_SUCCESS)
      started = &driver();
  });
  return started;
}

std::string status() {
  {
    const auto no_fork = hold_off_forks();  // As in Library::is_loaded.
    static const Outcome absent = attempt(api);
    if (absent) return cat("unavailable: ", absent->what());
  }
  return started_driver() != nullptr
             ? "available"
             : "available: the driver is present, and this process has not started it";
}

}  // namespace towline::cuda
