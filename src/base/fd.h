#pragma once

#include <shared_mutex>
#include <utility>

namespace towline {

/// Owns a descriptor. A forked child closes all of them at once: a child that kept them would hide its
/// parent's death from peers, and keep the port from the parent's successor.
class Fd {
 public:
  Fd() = default;
  /// Adopts `number`, which may be -1. Leaves errno as it was.
  explicit Fd(int number);
  Fd(Fd&& other) noexcept : number_(std::exchange(other.number_, -1)), generation_(other.generation_) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(number_, other.number_);
    std::swap(generation_, other.generation_);
    return *this;
  }
  ~Fd();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
  unsigned generation_ = 0;
};

/// Has a forked child close a descriptor that a library owns, or no longer.
void close_in_children(int number, bool closes);

/// Grows by one in each forked child. What was made in an earlier generation belongs to another process.
unsigned fork_generation();

/// For a call into a library with locks of its own. A child that was forked meanwhile would find them held
/// for ever, so a fork waits until the result is destroyed.
[[nodiscard]] std::shared_lock<std::shared_mutex> hold_off_forks();

}  // namespace towline
