#include "memory/cuda/api.h"

namespace towline::cuda {
namespace {

class LoadedVirtualMemory final : public VirtualMemory {
 public:
  explicit LoadedVirtualMemory(Devices& devices) : devices_(devices) {}

  std::shared_ptr<const Pages> create(int device, std::uint64_t bytes) override {
    const Scope scope(devices_.context(device));
    CUmemAllocationProp wanted{};
    wanted.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    wanted.requestedHandleTypes = kFileType;
    wanted.location = location_of(device);
    wanted.allocFlags.gpuDirectRDMACapable =
        devices_.attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0 ? 1 : 0;
    CUmemGenericAllocationHandle handle = 0;
    check_allocation(calls_.cuMemCreate(&handle, bytes, &wanted, 0), device, bytes);
    return adopt(device, handle, true);
  }

  std::shared_ptr<const Pages> retain(int device, std::uint64_t address) override {
    const Scope scope(devices_.context(device));
    CUmemGenericAllocationHandle handle = 0;
    if (calls_.cuMemRetainAllocationHandle(&handle, reinterpret_cast<void*>(address)) != CUDA_SUCCESS)
      return nullptr;
    CUmemAllocationProp made{};
    calls_.cuMemGetAllocationPropertiesFromHandle(&made, handle);
    return adopt(device, handle, (made.requestedHandleTypes & kFileType) != 0);
  }

  Fd export_file(int device, const Pages& pages) override {
    const Scope scope(devices_.context(device));
    int file = -1;
    const auto no_fork = hold_off_forks();  // A child that had the file would keep the pages.
    check(calls_.cuMemExportToShareableHandle(&file, pages.handle, kFileType, 0),
          cat("cannot export memory of cuda:", device), "the process may be out of descriptors (ulimit -n)");
    return Fd(file);
  }

  std::shared_ptr<const Pages> import_file(int device, const Fd& file) override {
    const Scope scope(devices_.context(device));
    CUmemGenericAllocationHandle handle = 0;
    check(calls_.cuMemImportFromShareableHandle(
              &handle, reinterpret_cast<void*>(static_cast<std::uintptr_t>(file.get())), kFileType),
          cat("cuda:", device, " cannot import the peer's GPU memory"),
          "give this container the peer's GPU too, and list it in CUDA_VISIBLE_DEVICES");
    return adopt(device, handle, false);
  }

  Allocation reserve(int device, std::uint64_t bytes) override {
    CUcontext context = devices_.context(device);
    const Scope scope(context);
    CUdeviceptr address = 0;
    check(calls_.cuMemAddressReserve(&address, bytes, kPageBytes, 0, 0),
          cat("cannot reserve ", format_size(bytes), " of addresses"), "raise the limit on them (ulimit -v)");
    return {{address, bytes},
            guard(context, [this, address, bytes] { calls_.cuMemAddressFree(address, bytes); })};
  }

  std::shared_ptr<void> map(int device, Range at, const Pages& pages, bool writable) override {
    CUcontext context = devices_.context(device);
    const Scope scope(context);
    const std::string failure = cat("cuda:", device, " cannot map GPU memory");
    check(calls_.cuMemMap(at.offset, at.length, 0, pages.handle, 0), failure);
    std::shared_ptr<void> mapping = guard(context, [this, at] { calls_.cuMemUnmap(at.offset, at.length); });
    const CUmemAccessDesc access{
        location_of(device), writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ};
    check(calls_.cuMemSetAccess(at.offset, at.length, &access, 1), failure,
          "it needs peer access to the GPU that has the memory, which nvidia-smi topo -p2p r shows");
    return mapping;
  }

 private:
  static constexpr CUmemAllocationHandleType kFileType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

  static CUmemLocation location_of(int device) { return {CU_MEM_LOCATION_TYPE_DEVICE, device}; }

  std::shared_ptr<const Pages> adopt(int device, CUmemGenericAllocationHandle handle, bool is_shareable) {
    auto owner = guard(devices_.context(device), [this, handle] { calls_.cuMemRelease(handle); });
    return std::make_shared<Pages>(Pages{handle, is_shareable, std::move(owner)});
  }

  Devices& devices_;
  const VirtualMemoryApi calls_;
};

}  // namespace

std::unique_ptr<VirtualMemory> load_virtual_memory(Devices& devices) {
  return std::make_unique<LoadedVirtualMemory>(devices);
}

}  // namespace towline::cuda
