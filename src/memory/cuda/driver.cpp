#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "memory/cuda/api.h"
#include "towline/options.h"

namespace towline::cuda {
namespace {

class LoadedDriver final : public Driver {
 public:
  bool is_inherited() const { return generation_ != fork_generation(); }

  CallerStreams& streams() override { return *streams_; }

  VirtualMemory& virtual_memory() override {
    if (why_no_virtual_memory_) throw Error(*why_no_virtual_memory_);
    return *virtual_memory_;
  }

  bool can_share_files(int device) override {
    return virtual_memory_ &&
           devices_.attribute(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) != 0 &&
           devices_.attribute(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) != 0;
  }

  std::optional<int> device_in_use() override { return devices_.in_use(); }

  // For driver-mapped memory, the range is that of the reservation.
  std::optional<Buffer> look_up(std::uint64_t address) override {
    const Scope scope(nullptr, Scope::kSafeInCapture);
    std::array asked{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                     CU_POINTER_ATTRIBUTE_MAPPED,
                     CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                     CU_POINTER_ATTRIBUTE_BUFFER_ID,
                     CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                     CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                     CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
    unsigned type = 0;
    unsigned is_mapped = 0;
    unsigned is_allocated = 0;
    Buffer found;
    std::array<void*, asked.size()> answers{
        &type,        &is_mapped, &found.device, &found.id, &found.addresses.offset, &found.addresses.length,
        &is_allocated};
    const CUresult result = api().cuPointerGetAttributes(asked.size(), asked.data(), answers.data(), address);
    if (result != CUDA_SUCCESS || type != CU_MEMORYTYPE_DEVICE || is_mapped == 0) return std::nullopt;
    if (is_allocated != 0 && found.addresses.contains({address, 1})) found.kind = Buffer::Kind::kAllocated;
    found.reservation = found.addresses;
    return found;
  }

  std::optional<Buffer> describe(Buffer buffer, std::uint64_t address) override {
    const Scope scope(context(buffer.device));
    const std::optional<Range> addresses = allocation_at(address);
    if (!addresses) return std::nullopt;
    buffer.addresses = *addresses;
    const bool is_mapped = virtual_memory_ && buffer.reservation.contains(*addresses) &&
                           virtual_memory_->retain(buffer.device, address);
    is_mapped ? void(buffer.kind = Buffer::Kind::kMapped) : void(buffer.reservation = *addresses);
    // It may have been unmapped meanwhile, which would pass for memory of another kind.
    const std::optional<Buffer> again = look_up(address);
    return again && again->id == buffer.id ? std::optional(buffer) : std::nullopt;
  }

  std::string bus_id(int device) override {
    std::array<char, 32> text{};
    check(api().cuDeviceGetPCIBusId(text.data(), text.size(), devices_.handle(device)),
          "cannot locate the GPU");
    return fold(text.data());
  }

  Allocation allocate(int device, std::uint64_t bytes) override {
    const Scope scope(context(device));
    CUdeviceptr address = 0;
    check_allocation(api().cuMemAlloc(&address, bytes), device, bytes);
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

  Outcome load_kernel(int device) override {
    const Scope scope(context(device));
    CUfunction kernel = nullptr;
    Outcome problem = attempt([&] { kernel = cuda::load_kernel(); });
    const std::lock_guard lock(mutex_);
    kernels_[device] = kernel;
    return problem;
  }

  std::unique_ptr<CopyStream> copy_stream(int device) override {
    const Scope scope(context(device));
    std::unique_lock lock(mutex_);
    CUfunction kernel = kernels_.at(device);
    lock.unlock();
    return create_copy_stream(context(device), kernel);
  }

  IpcHandle export_memory(int device, Range range) override {
    const std::string failure = cat(towline::describe(range), " on cuda:", device, " cannot be exported");
    const Scope scope(context(device));
    const std::optional<Range> allocation = allocation_at(range.offset);
    if (!allocation || !allocation->contains(range)) {
      fail(Code::kUnavailable, failure, ": they are not one allocation", hint("register each by itself"));
    }
    CUipcMemHandle exported{};
    check(api().cuIpcGetMemHandle(&exported, allocation->offset), failure);
    return {{exported.reserved, sizeof exported.reserved}, allocation->offset};
  }

  Allocation import_memory(int device, const std::string& handle) override {
    CUipcMemHandle exported{};
    if (handle.size() != sizeof exported.reserved) malformed("a CUDA IPC handle is malformed");
    std::memcpy(exported.reserved, handle.data(), handle.size());
    const Scope scope(context(device));
    CUdeviceptr address = 0;
    check(api().cuIpcOpenMemHandle(&address, exported, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
          cat("cuda:", device, " cannot map the peer's GPU memory"),
          "for memory from cudaMalloc, the peer must be another process in the same PID and IPC namespaces, "
          "on a GPU that this one sees and has peer access to");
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
    if (api().cuMemGetHandleForAddressRange == nullptr ||
        attribute(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0) {
      fail(Code::kUnavailable, "the driver has no dma-buf for cuda:", device);
    }
    int file = -1;
    check(api().cuMemGetHandleForAddressRange(&file, pages.offset, pages.length,
                                              CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
          "the memory has no dma-buf");
    return Fd(file);
  }

  void flush_nic_writes(int device) override {
    const auto options =
        static_cast<unsigned>(attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS));
    if ((options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) == 0 ||
        api().cuFlushGPUDirectRDMAWrites == nullptr)
      return;
    const Scope scope(context(device));
    check(api().cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                           CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES),
          "cannot flush the NIC's writes to the GPU");
  }

 private:
  static std::optional<Range> allocation_at(std::uint64_t address) {
    CUdeviceptr base = 0;
    std::size_t bytes = 0;
    if (api().cuMemGetAddressRange(&base, &bytes, address) != CUDA_SUCCESS || base + bytes <= address)
      return {};
    return Range{base, bytes};
  }

  int attribute(int device, CUdevice_attribute which) const { return devices_.attribute(device, which); }
  CUcontext context(int device) { return devices_.context(device); }

  const unsigned generation_ = fork_generation();
  Devices devices_;
  const std::unique_ptr<CallerStreams> streams_ = load_streams(devices_);
  std::unique_ptr<VirtualMemory> virtual_memory_;
  const Outcome why_no_virtual_memory_ = attempt([this] { virtual_memory_ = load_virtual_memory(devices_); });
  std::mutex mutex_;
  std::map<int, CUfunction> kernels_;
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
