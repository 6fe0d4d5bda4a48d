#include "memory/cuda/pinned.h"

#include <map>
#include <mutex>

#include "memory/cuda/driver.h"
#include "memory/range_set.h"

namespace towline::cuda {
namespace {

struct Books {
  std::mutex mutex;
  RangeSet pinned;
  std::multimap<std::uint64_t, char*> spare;
};

Books& books() {
  static auto* const all = new Books;  // Threads may outlive statics.
  return *all;
}

// Does nothing in a forked child, where the lock may be held for ever.
template <class Change>
auto on_return(const Change& change) {
  return [change, generation = fork_generation()](const void* /*same*/) {
    if (generation != fork_generation()) return;
    const std::lock_guard lock(books().mutex);
    change(books());
  };
}

}  // namespace

std::shared_ptr<void> pin(int device, Range range) {
  const std::shared_ptr<void> pinning = driver().pin(device, range);
  {
    const std::lock_guard lock(books().mutex);
    books().pinned.add(range);
  }
  return {pinning.get(), on_return([range, pinning](Books& all) { all.pinned.remove(range); })};
}

std::shared_ptr<char> borrow_pinned(int device, std::uint64_t bytes) {
  Driver& cuda = driver();
  std::unique_lock lock(books().mutex);
  const auto spare = books().spare.extract(bytes);
  lock.unlock();
  char* buffer = spare ? spare.mapped() : cuda.allocate_pinned(device, bytes);
  if (!spare) {
    const std::lock_guard again(books().mutex);
    books().pinned.add({reinterpret_cast<std::uint64_t>(buffer), bytes});
  }
  return {buffer, on_return([bytes, buffer](Books& all) { all.spare.emplace(bytes, buffer); })};
}

bool is_pinned(Range range) {
  const std::lock_guard lock(books().mutex);
  return books().pinned.covers(range);
}

}  // namespace towline::cuda
