#pragma once

#include <atomic>
#include <memory>

#include "base/text.h"
#include "memory/shared_memory.h"

namespace towline {

/// The memory that payloads pass through on their way, with one limit for the node. Nobody waits for it: who
/// gets none has a slower way. Memory that a peer can see is always new, so it never shows one peer the bytes
/// of another. Any thread may use it, and what it gives may outlive it.
class StagingPool {
 public:
  static constexpr std::uint64_t kLimit = 256 * kMiB;

  struct Buffer {
    std::shared_ptr<char> memory{};
    std::uint64_t bytes = 0;
  };

  explicit StagingPool(std::uint64_t limit = kLimit) : limit_(limit) {}

  /// For a ring, or for pages that are lent to a socket. Null if none can be had. The last quarter of the
  /// limit is kept for the other two calls.
  std::shared_ptr<SharedMemory> try_share(const char* name, std::uint64_t bytes);
  /// Pinned memory for copies to or from that GPU, which may take long. Failing that, 64 KiB of plain memory.
  Buffer for_device(int device, std::uint64_t bytes);
  /// Counts memory that its caller makes, until the result is gone. Null if there is no room.
  std::shared_ptr<void> try_reserve(std::uint64_t bytes) { return reserve(bytes, limit_); }

  std::uint64_t used() const { return *used_; }
  /// If so, what is not in use should be given back soon.
  bool is_short() const { return used() > limit_ / 2; }

 private:
  std::shared_ptr<void> reserve(std::uint64_t bytes, std::uint64_t limit);

  const std::uint64_t limit_;
  const std::shared_ptr<std::atomic<std::uint64_t>> used_ = std::make_shared<std::atomic<std::uint64_t>>();
};

}  // namespace towline
