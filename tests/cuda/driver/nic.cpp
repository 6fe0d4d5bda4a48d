// What a program asks of the driver on behalf of a NIC.
#include <sys/mman.h>
#include <unistd.h>

#include "knobs.h"
#include "memory.h"

using namespace test_cuda;

// The file has the size of a dma-buf, but none of its bytes.
CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr address, std::size_t bytes,
                                       CUmemRangeHandleType type, unsigned long long flags) {
  return call([&] {
    current();
    require(knobs.has_dma_buf != 0, "the device says that it has no dma-buf", CUDA_ERROR_NOT_SUPPORTED);
    require(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags == 0, "unknown type or flags");
    require((address | bytes) % ::sysconf(_SC_PAGESIZE) == 0, "a dma-buf is whole pages");
    if (blocks_under(address, bytes).empty()) fail(CUDA_ERROR_INVALID_VALUE);
    const int file = *static_cast<int*>(handle) = ::memfd_create("dma-buf", MFD_CLOEXEC);
    if (::ftruncate(file, static_cast<off_t>(bytes)) != 0) fail(CUDA_ERROR_OUT_OF_MEMORY);
  });
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget /*target*/,
                                    CUflushGPUDirectRDMAWritesScope /*scope*/) {
  return call([] { current(); });
}
