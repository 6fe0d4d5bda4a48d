#include "memory/staging_pool.h"

#include "base/error.h"
#include "base/safeguard.h"
#include "memory/scratch.h"

namespace towline {
namespace {

template <class Memory>
std::shared_ptr<Memory> with_reservation(std::shared_ptr<Memory> memory, std::shared_ptr<void> reservation) {
  Memory* const same = memory.get();
  return {std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<Memory>>>(std::move(reservation),
                                                                                      std::move(memory)),
          same};
}

}  // namespace

std::shared_ptr<SharedMemory> StagingPool::try_share(const char* name, std::uint64_t bytes) {
  std::shared_ptr<SharedMemory> memory;
  attempt([&] {
    if (auto reservation = reserve(bytes, limit_ - limit_ / 4))
      memory = with_reservation(SharedMemory::create(name, bytes), std::move(reservation));
  });
  return memory;
}

StagingPool::Buffer StagingPool::for_device(int device, std::uint64_t bytes) {
  constexpr std::uint64_t kLeast = 64 * kKiB;
  Buffer buffer;
  attempt([&] {
    if (auto reservation = try_reserve(bytes))
      buffer = {with_reservation(scratch(device, bytes), std::move(reservation)), bytes};
  });
  return buffer.memory ? buffer : Buffer{scratch(kHost, kLeast), kLeast};
}

std::shared_ptr<void> StagingPool::reserve(std::uint64_t bytes, std::uint64_t limit) {
  std::uint64_t used = *used_;
  do {
    if (used + bytes > limit && !TOWLINE_WITHOUT(staging_limit)) return nullptr;
  } while (!used_->compare_exchange_weak(used, used + bytes));
  return {used_.get(), [total = used_, bytes](void* /*same*/) { *total -= bytes; }};
}

}  // namespace towline
