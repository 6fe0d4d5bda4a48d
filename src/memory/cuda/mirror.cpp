#include "memory/cuda/mirror.h"

#include <atomic>

#include "base/backoff.h"
#include "base/threads.h"

namespace towline::cuda {
namespace {

// The allocations of neighbours whose mappings are being closed.
std::atomic<int> closing_allocations = 0;

}  // namespace

/// The mappings go before their addresses.
struct Mirror::Memory {
  Allocation addresses;
  std::vector<std::shared_ptr<void>> mappings;
};

Mirror::Mirror(int device, Range original)
    : device_(device), original_(original), memory_(std::make_shared<Memory>()) {}

// The result of `lifetime` must not expire before the last step, so the parts go first.
Mirror::~Mirror() {
  if (!memory_->addresses.owner) return;
  const bool is_allocation = memory_->mappings.empty();
  closing_allocations += is_allocation ? 1 : 0;
  attempt([&] {
    release_in_background({nullptr, [memory = std::move(memory_), is_allocation](const void* /*null*/) {
                             memory->mappings.clear();
                             memory->addresses = {};
                             closing_allocations -= is_allocation ? 1 : 0;
                           }});
  });
}

void Mirror::map(Range addresses, const Pages& pages, bool writable) {
  const std::lock_guard lock(mapping_);
  if (has(addresses)) return;
  if (!original_.contains(addresses)) malformed("the peer granted memory that is out of bounds");
  VirtualMemory& calls = driver().virtual_memory();
  const std::uint64_t first = original_.offset / kPageBytes * kPageBytes;
  if (!memory_->addresses.owner)
    memory_->addresses = calls.reserve(device_, whole_pages(original_.end() - first));
  const std::uint64_t shift = memory_->addresses.addresses.offset - first;
  memory_->mappings.reserve(memory_->mappings.size() + 1);
  memory_->mappings.push_back(
      calls.map(device_, {addresses.offset + shift, addresses.length}, pages, writable));
  note(addresses, shift);
}

// The driver refuses an allocation that has taken the place of one that is still mapped here.
void Mirror::open(const IpcHandle& allocation) {
  const std::lock_guard lock(mapping_);
  if (memory_->addresses.owner) return;
  const auto import = [&] { memory_->addresses = driver().import_memory(device_, allocation.handle); };
  if (closing_allocations == 0 || attempt(import)) {
    const Time deadline = Clock::now() + std::chrono::seconds(1);
    for (Backoff backoff; closing_allocations > 0 && Clock::now() < deadline;) backoff.pause();
    import();
  }
  const Range here = memory_->addresses.addresses;
  if (!Range{allocation.base, here.length}.contains(original_))
    malformed("the peer granted memory that is out of bounds");
  note(original_, here.offset - allocation.base);
}

void Mirror::note(Range addresses, std::uint64_t shift) {
  std::vector<Shifts::Entry> entries = shifts()->entries();
  entries.push_back({addresses, shift});
  auto more = std::make_shared<Shifts>(std::move(entries));
  const std::lock_guard lock(mutex_);
  shifts_ = std::move(more);
}

std::shared_ptr<const Shifts> Mirror::shifts() const {
  const std::lock_guard lock(mutex_);
  return shifts_;
}

bool Mirror::has(Range addresses) const {
  const std::shared_ptr<const Shifts> mapped = shifts();
  const Shifts::Entry* entry = mapped->find(addresses);
  return entry != nullptr && entry->range.contains(addresses);
}

}  // namespace towline::cuda
