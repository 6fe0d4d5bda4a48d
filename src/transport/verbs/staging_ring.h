#pragma once

#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>

#include "memory/scratch.h"
#include "memory/staging_pool.h"
#include "transport/verbs/fabric.h"

namespace towline::verbs {

/// The slots through which one peer's chunks pass, at an end whose memory the NICs cannot reach. Peers share
/// none, as a ring's key opens all of it. Any thread may use it, and destroying it blocks.
class StagingRing {
 public:
  /// It counts against the node's limit from here on. Throws kUnavailable, for Reason::kNoRoom.
  explicit StagingRing(StagingPool& pool) : reservation_(pool.try_reserve(kBytes)) {
    if (!reservation_) fail(Code::kUnavailable, Reason::kNoRoom, "all staging memory is in use");
  }

  bool is_ready() const { return is_ready_; }
  /// Makes and registers the memory, pinned if it is for a GPU. Blocks, and throws kUnavailable.
  void prepare(const Fabric& fabric, int device, bool lend) {
    const std::lock_guard lock(mutex_);
    if (is_ready_) return;
    if (!memory_) memory_ = scratch(device, kBytes);
    if (lend) std::memset(memory_.get(), 0, kBytes);
    keys_ = fabric.register_memory({reinterpret_cast<std::uint64_t>(memory_.get()), kBytes}, kHost, lend);
    is_ready_ = true;
  }

  char* data(std::uint32_t slot) const { return memory_.get() + slot * wire::kStageBytes; }
  wire::RemoteRegion region(std::uint32_t slot, Right right) const {
    return keys_->region({reinterpret_cast<std::uint64_t>(data(slot)), wire::kStageBytes}, right);
  }

 private:
  static constexpr std::uint64_t kBytes = wire::kStageSlots * wire::kStageBytes;

  const std::shared_ptr<void> reservation_;
  std::mutex mutex_;
  std::atomic<bool> is_ready_ = false;
  std::shared_ptr<char> memory_;
  std::shared_ptr<MemoryKeys> keys_;
};

/// A connection's rings, which it makes when they are first needed.
struct StagingRings {
  const std::shared_ptr<StagingRing>& get(StagingPool& pool, int device) {
    std::shared_ptr<StagingRing>& ring = device == kHost ? plain : pinned;
    if (!ring) ring = std::make_shared<StagingRing>(pool);
    return ring;
  }

  std::shared_ptr<StagingRing> plain;
  std::shared_ptr<StagingRing> pinned;
};

}  // namespace towline::verbs
