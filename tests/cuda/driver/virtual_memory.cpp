// Driver-mapped memory. Its pages are a file, which is also what a process exports.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <string>

#include "capture.h"
#include "memory.h"

using namespace test_cuda;

namespace {

constexpr std::uint64_t kGranularity = std::uint64_t{2} << 20;
constexpr std::string_view kFileName = "test-gpu-pages-";
constexpr int kNothingThere = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// They last while a handle or a mapping has them.
struct Pages {
  Pages(int its_file, std::uint64_t length, int its_device, bool imported)
      : file(its_file),
        bytes(length),
        alias(map_or_fail(bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file)),
        is_imported(imported) {
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, its_device};
    is_imported ? ++knobs.imports : knobs.device_bytes += static_cast<std::int64_t>(bytes);
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() {
    ::munmap(alias, bytes);
    ::close(file);
    is_imported ? --knobs.imports : knobs.device_bytes -= static_cast<std::int64_t>(bytes);
  }

  const int file;
  const std::uint64_t bytes;
  char* const alias;
  const bool is_imported;
  const CUmemGenericAllocationHandle handle = new_handle<CUmemGenericAllocationHandle>();
  CUmemAllocationProp properties{};
};

/// Once for each reference.
using Handles = std::multimap<CUmemGenericAllocationHandle, std::shared_ptr<Pages>>;
/// Their lengths, by their addresses.
struct Reservations : std::map<std::uint64_t, std::uint64_t> {};

CUmemGenericAllocationHandle add_reference(const std::shared_ptr<Pages>& pages) {
  return lasting<Handles>().emplace(pages->handle, pages)->first;
}

Handles::iterator reference_of(CUmemGenericAllocationHandle handle) {
  const auto found = lasting<Handles>().find(handle);
  require(found != lasting<Handles>().end(), "no such handle");
  return found;
}

void require_granules(std::uint64_t bits) { require(bits % kGranularity == 0, "it is not whole granules"); }

std::vector<std::shared_ptr<Block>> mappings_of(std::uint64_t address, std::uint64_t bytes) {
  auto blocks = blocks_under(address, bytes);
  require(!blocks.empty() && blocks.front()->address == address &&
              blocks.front()->kind == Block::Kind::kMapped &&
              blocks.back()->address + blocks.back()->bytes == address + bytes,
          "the range is not whole mappings");
  return blocks;
}

}  // namespace

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                     const CUmemAllocationProp* wanted, unsigned long long flags) {
  return call([&] {
    forbid_during_capture();
    require(flags == 0 && bytes > 0 && wanted->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
            "unknown flags, type or location");
    require_granules(bytes);
    const int device = context_of(wanted->location.id).device;
    if (bytes > kCapacity || knobs.refuse_memory != 0) fail(CUDA_ERROR_OUT_OF_MEMORY);
    const int file = ::memfd_create((std::string(kFileName) + std::to_string(device)).c_str(), MFD_CLOEXEC);
    if (::ftruncate(file, static_cast<off_t>(bytes)) != 0) fail(CUDA_ERROR_OUT_OF_MEMORY);
    const auto pages = std::make_shared<Pages>(file, bytes, device, false);
    pages->properties = *wanted;
    *handle = add_reference(pages);
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call([&] {
    forbid_during_capture();
    lasting<Handles>().erase(reference_of(handle));
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  return call([&] {
    const auto block = find_block(reinterpret_cast<std::uint64_t>(address));
    if (!block || !block->pages) fail(CUDA_ERROR_INVALID_VALUE);
    *handle = add_reference(std::static_pointer_cast<Pages>(block->pages));
  });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                CUmemGenericAllocationHandle handle) {
  return call([&] { *properties = reference_of(handle)->second->properties; });
}

CUresult cuMemExportToShareableHandle(void* exported, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return call([&] {
    const Pages& pages = *reference_of(handle)->second;
    require(flags == 0 && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, "unknown flags or type");
    require((pages.properties.requestedHandleTypes & type) != 0, "its maker has not asked for such handles");
    const int file = *static_cast<int*>(exported) = ::fcntl(pages.file, F_DUPFD_CLOEXEC, 0);
    if (file < 0) fail(CUDA_ERROR_OUT_OF_MEMORY);
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* exported,
                                        CUmemAllocationHandleType type) {
  return call([&] {
    forbid_during_capture();
    const auto file = static_cast<int>(reinterpret_cast<std::uintptr_t>(exported));
    std::error_code absent;
    const std::string name = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file), absent);
    const std::size_t found = name.find(kFileName);
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && found != std::string::npos,
            "it is no export");
    changed().wait(mutex(), [] { return knobs.hang_imports == 0; });
    if (knobs.refuse_imports != 0) fail(CUDA_ERROR_INVALID_DEVICE);
    struct stat status{};
    ::fstat(file, &status);
    const int device = name.at(found + kFileName.size()) - '0';
    *handle = add_reference(
        std::make_shared<Pages>(::fcntl(file, F_DUPFD_CLOEXEC, 0), status.st_size, device, true));
  });
}

// A granule is left out at each end, so that no two reservations are neighbours.
CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t alignment,
                             CUdeviceptr /*hint*/, unsigned long long flags) {
  return call([&] {
    require(flags == 0 && bytes > 0 && (alignment == 0 || kGranularity % alignment == 0),
            "unknown flags or alignment");
    require_granules(bytes);
    const auto start =
        reinterpret_cast<std::uint64_t>(map_or_fail(bytes + 2 * kGranularity, PROT_NONE, kNothingThere, -1));
    *address = start / kGranularity * kGranularity + kGranularity;
    ::munmap(reinterpret_cast<void*>(start), *address - start);
    if (const std::uint64_t rest = start % kGranularity; rest > 0)
      ::munmap(reinterpret_cast<void*>(*address + bytes + kGranularity), rest);
    lasting<Reservations>()[*address] = bytes;
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t bytes) {
  return call([&] {
    const auto found = lasting<Reservations>().find(address);
    require(found != lasting<Reservations>().end() && found->second == bytes, "no such reservation");
    for (std::uint64_t at = address; at < address + bytes; at += kGranularity)
      require(!find_block(at), "the reservation still has a mapping");
    lasting<Reservations>().erase(found);
    ::munmap(reinterpret_cast<void*>(address), bytes + kGranularity);
  });
}

CUresult cuMemMap(CUdeviceptr address, std::size_t bytes, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return call([&] {
    forbid_during_capture();
    const std::shared_ptr<Pages> pages = reference_of(handle)->second;
    require(flags == 0 && offset == 0 && bytes == pages->bytes, "only whole pages can be mapped");
    require_granules(address);
    const auto after = lasting<Reservations>().upper_bound(address);
    require(after != lasting<Reservations>().begin() &&
                address + bytes <= std::prev(after)->first + std::prev(after)->second,
            "the addresses are not reserved");
    auto block = std::make_shared<Block>(Block::Kind::kMapped, current(), bytes);
    block->address = address;
    block->alias = pages->alias;
    block->device = pages->properties.location.id;
    block->pages = pages;
    std::tie(block->reserved_at, block->reserved_bytes) = *std::prev(after);
    add_block(std::move(block));
    map_for_program(bytes, pages->file, address);
  });
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t bytes) {
  return call([&] {
    for (const auto& block : mappings_of(address, bytes)) remove_block(block->address, Block::Kind::kMapped);
    map_or_fail(bytes, PROT_NONE, kNothingThere, -1, address);
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* wanted,
                        std::size_t count) {
  return call([&] {
    forbid_during_capture();
    require(count == 1 && wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE, "unknown location");
    if (knobs.mapping_waits != 0) wait_for_whole_gpu(current());
    for (const auto& block : mappings_of(address, bytes)) {
      block->access.at(static_cast<std::size_t>(context_of(wanted->location.id).device)) = wanted->flags;
      const bool is_imported = std::static_pointer_cast<Pages>(block->pages)->is_imported;
      if (is_imported && wanted->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) ++knobs.writable_imports;
    }
  });
}
