#pragma once

#include <atomic>
#include <memory>
#include <string_view>

#include "base/text.h"
#include "memory/shared_memory.h"

namespace towline::net {

/// A stream of bytes in each direction between two processes of one host, without system calls. Each writes
/// only to memory of its own, which the other maps for reading. Waking the other is left to the user, who has
/// a socket for it. Calls must not overlap, but for `has_input` and `set_attended`.
class ShmQueue {
 public:
  /// Of each direction.
  static constexpr std::size_t kCapacity = 128 * kKiB;

  /// These two throw kUnavailable. All calls but `file` need both.
  ShmQueue();
  void join(const Fd& peers_file);
  bool is_joined() const { return theirs_ != nullptr; }
  /// For the peer to join, until `close_file`.
  int file() const { return ours_->file(); }
  void close_file() { ours_->close_file(); }

  struct Moved {
    std::size_t bytes = 0;
    bool must_wake_peer = false;
  };
  /// Takes what fits. If that is not all, the peer wakes this end when there is room.
  /// These two throw kRefused if the peer's counts are impossible.
  Moved send(std::string_view bytes);
  /// Copies all that has come to `bytes`, which has room for `kCapacity`.
  Moved receive(char* bytes);

  bool has_input() const;
  /// A promise to look without being woken. After withdrawing it, look once more.
  void set_attended(bool attended);

 private:
  std::uint64_t room();

  std::shared_ptr<SharedMemory> ours_;
  std::shared_ptr<SharedMemory> theirs_;
  std::uint64_t written_ = 0;
  /// Up to where `written_` may go, by what the peer had taken at the last look.
  std::uint64_t limit_ = 0;
  bool wants_room_ = false;
  std::atomic<std::uint64_t> taken_ = 0;
};

}  // namespace towline::net
