#include "memory/cuda/own_memory.h"

#include <cstring>

#include "base/per_process.h"
#include "memory/cuda/reservation.h"

namespace towline::cuda {
namespace {

struct OwnMemory {
  struct One {
    Range addresses;
    /// Null if it is from cudaMalloc.
    std::shared_ptr<const Pages> pages;
  };

  std::optional<One> at(std::uint64_t address) {
    const std::lock_guard lock(mutex);
    const auto next = by_end.upper_bound(address);
    if (next == by_end.end() || next->second.addresses.offset > address) return std::nullopt;
    return next->second;
  }

  std::mutex mutex;
  std::map<std::uint64_t, One> by_end;
};

OwnMemory& own_memory() { return per_process<OwnMemory>(); }

}  // namespace

Allocation allocate_own(int device, std::uint64_t bytes) {
  bytes = whole_pages(bytes);
  const std::shared_ptr<const Pages> pages =
      driver().can_share_files(device) ? driver().virtual_memory().create(device, bytes) : nullptr;
  Allocation made =
      pages ? driver().virtual_memory().reserve(device, bytes) : driver().allocate(device, bytes);
  const Range addresses = made.addresses;
  std::shared_ptr<void> mapping =
      pages ? driver().virtual_memory().map(device, addresses, *pages, true) : nullptr;
  auto give_back = [addresses, mapping = std::move(mapping),
                    memory = std::move(made.owner)](const void* /*same*/) mutable {
    std::unique_lock lock(own_memory().mutex);
    const auto forgotten = own_memory().by_end.extract(addresses.end());
    lock.unlock();
    mapping.reset();
    memory.reset();
  };
  std::shared_ptr<void> owner(reinterpret_cast<void*>(addresses.offset), std::move(give_back));
  const std::lock_guard lock(own_memory().mutex);
  own_memory().by_end[addresses.end()] = {addresses, pages};
  return {addresses, std::move(owner)};
}

std::optional<Range> own_memory_at(std::uint64_t address) {
  const std::optional<OwnMemory::One> own = own_memory().at(address);
  return own ? std::optional(own->addresses) : std::nullopt;
}

// The bytes of an IPC export are the address at which the allocation starts, and then its handle.
std::shared_ptr<Export> export_fixed(Range addresses, int device) {
  if (const auto own = own_memory().at(addresses.offset); own && own->pages) {
    auto made = std::make_shared<Reservation>(own->addresses, device);
    made->add({own->addresses, 0, device, Buffer::Kind::kMapped, own->addresses}, own->pages);
    return made;
  }
  const IpcHandle exported = driver().export_memory(device, addresses);
  auto made = std::make_shared<Export>(Export::Kind::kCudaIpc, addresses, device);
  made->bytes.assign(reinterpret_cast<const char*>(&exported.base), sizeof exported.base) += exported.handle;
  return made;
}

IpcHandle ipc_handle_in(std::string_view bytes) {
  IpcHandle found;
  if (bytes.size() < sizeof found.base) malformed("the peer's keys are malformed");
  std::memcpy(&found.base, bytes.data(), sizeof found.base);
  found.handle = bytes.substr(sizeof found.base);
  return found;
}

}  // namespace towline::cuda
