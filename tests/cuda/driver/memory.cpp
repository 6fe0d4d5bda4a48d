#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "capture.h"

namespace test_cuda {
namespace {

using Blocks = std::map<std::uint64_t, std::shared_ptr<Block>>;
using Kind = Block::Kind;

std::uint64_t page_size() { return static_cast<std::uint64_t>(::getpagesize()); }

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
void check_copy(std::uint64_t address, std::uint64_t bytes, bool writing) {
  require(find_block(address) != nullptr, "an address is neither a GPU's nor pinned");
  const auto blocks = blocks_under(address, bytes);
  require(!blocks.empty(), "the bytes leave their allocation");
  for (const auto& block : blocks)
    require(block->kind != Kind::kMapped || block->allows(current(), writing), "the GPU has no such access");
}

void copy_now(std::uint64_t to, std::uint64_t from, std::uint64_t bytes) {
  while (bytes > 0) {
    std::unique_lock lock(mutex());
    const auto destination = find_block(to);
    const auto source = find_block(from);
    lock.unlock();
    require(destination && source, "memory was unmapped under a copy", CUDA_ERROR_ILLEGAL_ADDRESS);
    const std::uint64_t length = std::min(
        {bytes, destination->address + destination->bytes - to, source->address + source->bytes - from});
    std::memcpy(destination->reach(to), source->reach(from), length);
    to += length;
    from += length;
    bytes -= length;
  }
}

}  // namespace

char* map_for_program(std::uint64_t bytes, int file, std::uint64_t at) {
  const char* setting = ::secure_getenv("TEST_CUDA_PEER_MEMORY");
  const std::string_view peer_memory = setting != nullptr ? setting : "0";
  if (peer_memory == "astray")
    return map_or_fail(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, at);
  return map_or_fail(bytes, peer_memory == "1" ? PROT_READ | PROT_WRITE : PROT_NONE, MAP_SHARED, file, at);
}

char* map_or_fail(std::uint64_t bytes, int access, int flags, int file, std::uint64_t at) {
  void* memory =
      ::mmap(reinterpret_cast<void*>(at), bytes, access, flags | (at != 0 ? MAP_FIXED : 0), file, 0);
  if (memory == MAP_FAILED) fail(CUDA_ERROR_OUT_OF_MEMORY);
  return static_cast<char*>(memory);
}

Block::Block(Kind of_kind, Context& in_context, std::uint64_t length)
    : kind(of_kind),
      context(&in_context),
      bytes(length),
      device(in_context.device),
      id(new_handle<std::uintptr_t>()) {}

bool Block::allows(const Context& user, bool writing) const {
  if (kind != Kind::kMapped) return context == &user || is_portable;
  const CUmemAccess_flags own = access.at(static_cast<std::size_t>(user.device));
  return own == CU_MEM_ACCESS_FLAGS_PROT_READWRITE || (own == CU_MEM_ACCESS_FLAGS_PROT_READ && !writing);
}

Block::~Block() {
  if (file < 0) return;
  if (address != 0) ::munmap(reinterpret_cast<void*>(address), bytes + page_size());
  if (alias != nullptr) ::munmap(alias, bytes);
  ::close(file);
}

// The extra page keeps two blocks from being neighbours.
void Block::map(int owned_file) {
  file = owned_file;
  alias = map_or_fail(bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file);
  address = reinterpret_cast<std::uint64_t>(map_for_program(bytes + page_size(), file));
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

std::vector<std::shared_ptr<Block>> blocks_under(std::uint64_t address, std::uint64_t bytes) {
  std::vector<std::shared_ptr<Block>> blocks;
  for (std::uint64_t at = address; at < address + bytes; at = blocks.back()->address + blocks.back()->bytes) {
    blocks.push_back(find_block(at));
    if (!blocks.back()) return {};
  }
  return blocks;
}

std::shared_ptr<Block> remove_block(std::uint64_t address, Kind kind) {
  current();
  forbid_during_capture();
  auto block = find_block(address);
  require(block && block->address == address && block->kind == kind, "no such memory starts at the address");
  if (kind != Kind::kMapped || knobs.unmap_at_once == 0) wait_for_whole_gpu(*block->context);
  block->is_gone = true;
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
    if (bytes > kCapacity || knobs.refuse_memory != 0) fail(CUDA_ERROR_OUT_OF_MEMORY);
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
    changed().wait(mutex(), [] { return knobs.hang_pinning == 0; });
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

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers,
                                CUdeviceptr address) {
  return call([&] {
    const auto block = find_block(address);
    for (unsigned index = 0; index < count; ++index) {
      const auto answer = [&](auto value) { std::memcpy(answers[index], &value, sizeof value); };
      const bool is_mapped = block && block->kind == Kind::kMapped;
      switch (attributes[index]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
          answer(!block ? CUmemorytype{} : block->is_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
          break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
          answer(block ? block->device : CU_DEVICE_INVALID);
          break;
        case CU_POINTER_ATTRIBUTE_MAPPED:
          answer(block != nullptr);
          break;
        case CU_POINTER_ATTRIBUTE_BUFFER_ID:
          answer(block ? block->id : 0);
          break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
          answer(!block ? 0 : is_mapped ? block->reserved_at : block->address);
          break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
          answer(!block ? 0 : is_mapped ? block->reserved_bytes : block->bytes);
          break;
        case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
          answer(block && block->is_exportable);
          break;
        default:
          reject(CUDA_ERROR_INVALID_VALUE, "this driver lacks the attribute");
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
    check_copy(to, bytes, true);
    check_copy(from, bytes, false);
    enqueue(stream_of(stream), {.run = [=] { copy_now(to, from, bytes); }, .counter = &knobs.copies});
  });
}
