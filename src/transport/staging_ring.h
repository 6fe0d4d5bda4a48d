#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "memory/staging_pool.h"
#include "wire/staging_messages.h"

namespace towline {

/// The slots through which one peer's chunks pass, at an end whose memory a device cannot reach. Peers share
/// none, as a ring's export opens all of it. Any thread may use it, and destroying it blocks.
class StagingRing {
 public:
  /// The export goes first.
  struct Memory {
    std::shared_ptr<void> owner{};
    std::shared_ptr<const Export> exported{};
  };
  /// Blocks, and throws kUnavailable.
  using Make = std::function<Memory(std::uint64_t bytes)>;

  /// It counts against the pool's limit from here on. Throws kUnavailable, for Reason::kNoRoom.
  StagingRing(StagingPool& pool, std::uint64_t slot_bytes, Make make)
      : slot_bytes_(slot_bytes), reservation_(pool.try_reserve(bytes())), make_(std::move(make)) {
    if (!reservation_) fail(Code::kUnavailable, Reason::kNoRoom, "all staging memory is in use");
  }

  bool is_ready() const { return is_ready_; }
  /// Makes the memory, which the other calls need.
  void prepare() {
    const std::lock_guard lock(mutex_);
    if (!is_ready_) memory_ = make_(bytes());
    is_ready_ = true;
  }

  const std::shared_ptr<const Export>& exported() const { return memory_.exported; }
  int device() const { return exported()->device; }
  char* data(std::uint32_t slot) const {
    return reinterpret_cast<char*>(exported()->addresses.offset + slot * slot_bytes_);
  }

 private:
  std::uint64_t bytes() const { return wire::kStageSlots * slot_bytes_; }

  const std::uint64_t slot_bytes_;
  const std::shared_ptr<void> reservation_;
  const Make make_;
  std::mutex mutex_;
  std::atomic<bool> is_ready_ = false;
  Memory memory_;
};

/// A connection's rings, by the device whose bytes they take, and by whether they must lie in host memory.
using StagingRings = std::map<std::pair<int, bool>, std::shared_ptr<StagingRing>>;

}  // namespace towline
