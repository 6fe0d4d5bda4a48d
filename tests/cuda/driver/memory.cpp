#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "capture.h"

namespace test_cuda {
namespace {

using Blocks = std::map<std::uint64_t, std::shared_ptr<Block>>;
using Kind = Block::Kind;

constexpr std::uint64_t kCapacity = std::uint64_t{16} << 30;

std::uint64_t page_size() { return static_cast<std::uint64_t>(::getpagesize()); }

bool has_peer_memory() {
  const char* setting = ::secure_getenv("TEST_CUDA_PEER_MEMORY");
  return setting != nullptr && std::string_view(setting) == "1";
}

char* map_or_fail(std::uint64_t bytes, int access, int flags, int file) {
  void* memory = ::mmap(nullptr, bytes, access, flags, file, 0);
  if (memory == MAP_FAILED) fail(CUDA_ERROR_OUT_OF_MEMORY);
  return static_cast<char*>(memory);
}

bool overlaps_a_block(std::uint64_t address, std::uint64_t bytes) {
  const auto next = lasting<Blocks>().lower_bound(address);
  return find_block(address) || (next != lasting<Blocks>().end() && next->first - address < bytes);
}

void add_host_block(Kind kind, void* memory, std::uint64_t bytes, bool is_portable) {
  auto block = std::make_shared<Block>(kind, current(), bytes);
  block->alias = static_cast<char*>(memory);
  block->address = reinterpret_cast<std::uint64_t>(memory);
  block->is_portable = is_portable;
  add_block(std::move(block));
}

// NVIDIA's driver takes pageable memory too, but then blocks the caller.
std::shared_ptr<Block> block_to_copy(std::uint64_t address, std::uint64_t bytes) {
  require(find_block(address) != nullptr, "an address is neither a GPU's nor pinned");
  auto block = find_block(address, bytes);
  require(block != nullptr, "the bytes leave their allocation");
  return block;
}

}  // namespace

Block::Block(Kind of_kind, Context& in_context, std::uint64_t length)
    : kind(of_kind), context(&in_context), bytes(length), device(in_context.device) {}

Block::~Block() {
  if (file < 0) return;
  if (address != 0) ::munmap(reinterpret_cast<void*>(address), bytes + page_size());
  if (alias != nullptr) ::munmap(alias, bytes);
  ::close(file);
}

// The extra page keeps two blocks from being neighbours.
void Block::map(int owned_file) {
  constexpr int kOpen = PROT_READ | PROT_WRITE;
  file = owned_file;
  alias = map_or_fail(bytes, kOpen, MAP_SHARED, file);
  address = reinterpret_cast<std::uint64_t>(
      map_or_fail(bytes + page_size(), has_peer_memory() ? kOpen : PROT_NONE, MAP_SHARED, file));
}

void add_block(std::shared_ptr<Block> block) {
  const std::uint64_t address = block->address;
  require(!overlaps_a_block(address, block->bytes), "pinned memory was unmapped before it was unregistered");
  lasting<Blocks>()[address] = std::move(block);
}

std::shared_ptr<Block> find_block(std::uint64_t address, std::uint64_t bytes) {
  const auto next = lasting<Blocks>().upper_bound(address);
  if (next == lasting<Blocks>().begin()) return nullptr;
  const auto& block = std::prev(next)->second;
  const std::uint64_t offset = address - block->address;
  return offset < block->bytes && bytes <= block->bytes - offset ? block : nullptr;
}

std::shared_ptr<Block> remove_block(std::uint64_t address, Kind kind) {
  current();
  forbid_during_capture();
  auto block = find_block(address);
  require(block && block->address == address && block->kind == kind, "no such memory starts at the address");
  wait_for_whole_gpu(*block->context);
  lasting<Blocks>().erase(address);
  return block;
}

}  // namespace test_cuda

using namespace test_cuda;

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return call([&] {
    auto block = std::make_shared<Block>(Kind::kDevice, current(), bytes);
    forbid_during_capture();
    require(bytes > 0, "an allocation is empty");
    if (bytes > kCapacity) fail(CUDA_ERROR_OUT_OF_MEMORY);
    block->map(::memfd_create("test-gpu", MFD_CLOEXEC));
    if (::ftruncate(block->file, static_cast<off_t>(bytes)) != 0) fail(CUDA_ERROR_OUT_OF_MEMORY);
    block->is_exportable = knobs.unexportable == 0;
    *address = block->address;
    add_block(std::move(block));
    knobs.device_bytes += static_cast<std::int64_t>(bytes);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return call([&] {
    const auto block = remove_block(address, Kind::kDevice);
    // A process that still has it mapped reads zeros from now on.
    ::madvise(block->alias, block->bytes, MADV_REMOVE);
    knobs.device_bytes -= static_cast<std::int64_t>(block->bytes);
  });
}

CUresult cuMemHostAlloc(void** memory, std::size_t bytes, unsigned /*flags*/) {
  return call([&] {
    current();
    forbid_during_capture();
    *memory = map_or_fail(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    add_host_block(Kind::kHostAllocated, *memory, bytes, true);
  });
}

CUresult cuMemHostRegister(void* memory, std::size_t bytes, unsigned flags) {
  return call([&] {
    current();
    forbid_during_capture();
    const auto address = reinterpret_cast<std::uint64_t>(memory);
    const std::uint64_t lead = address % page_size();
    require(bytes > 0 && ::msync(static_cast<char*>(memory) - lead, lead + bytes, MS_ASYNC) == 0,
            "the memory is not mapped");
    if (overlaps_a_block(address, bytes)) fail(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    if (knobs.refuse_pinning != 0) fail(CUDA_ERROR_OUT_OF_MEMORY);
    add_host_block(Kind::kHostRegistered, memory, bytes, (flags & CU_MEMHOSTREGISTER_PORTABLE) != 0);
    knobs.registered_bytes += static_cast<std::int64_t>(bytes);
  });
}

CUresult cuMemHostUnregister(void* memory) {
  return call([&] {
    const auto block = remove_block(reinterpret_cast<std::uint64_t>(memory), Kind::kHostRegistered);
    knobs.registered_bytes -= static_cast<std::int64_t>(block->bytes);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, std::size_t* bytes, CUdeviceptr address) {
  return call([&] {
    current();
    const auto block = find_block(address);
    if (!block) fail(CUDA_ERROR_NOT_FOUND);
    if (base != nullptr) *base = block->address;
    if (bytes != nullptr) *bytes = block->bytes;
  });
}

// The file has the size of a dma-buf, but none of its bytes.
CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr address, std::size_t bytes,
                                       CUmemRangeHandleType type, unsigned long long flags) {
  return call([&] {
    current();
    require(knobs.has_dma_buf != 0, "the device says that it has no dma-buf", CUDA_ERROR_NOT_SUPPORTED);
    require(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags == 0, "unknown type or flags");
    require((address | bytes) % ::sysconf(_SC_PAGESIZE) == 0, "a dma-buf is whole pages");
    if (!find_block(address, bytes)) fail(CUDA_ERROR_INVALID_VALUE);
    const int file = *static_cast<int*>(handle) = ::memfd_create("dma-buf", MFD_CLOEXEC);
    if (::ftruncate(file, static_cast<off_t>(bytes)) != 0) fail(CUDA_ERROR_OUT_OF_MEMORY);
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers,
                                CUdeviceptr address) {
  return call([&] {
    const auto block = find_block(address);
    for (unsigned index = 0; index < count; ++index) {
      if (attributes[index] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        unsigned& type = *static_cast<unsigned*>(answers[index]) = 0;
        if (block) type = block->is_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      } else {
        require(attributes[index] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, "this driver lacks the attribute");
        *static_cast<int*>(answers[index]) = block ? block->device : CU_DEVICE_INVALID;
      }
    }
  });
}

CUresult cuPointerSetAttribute(const void* /*value*/, CUpointer_attribute attribute, CUdeviceptr address) {
  return call([&] {
    current();
    require(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, "the attribute cannot be set");
    if (!find_block(address)) fail(CUDA_ERROR_INVALID_VALUE);
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return call([&] {
    current();
    if (bytes == 0) return;
    require(to >= from + bytes || from >= to + bytes, "the source and the destination overlap");
    const auto copy = [=, destination = block_to_copy(to, bytes), source = block_to_copy(from, bytes)] {
      std::memcpy(destination->reach(to), source->reach(from), bytes);
    };
    enqueue(stream_of(stream), {.run = copy, .counter = &knobs.copies});
  });
}
