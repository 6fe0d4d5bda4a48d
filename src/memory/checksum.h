#pragma once

#include <atomic>

#include "memory/layout.h"
#include "memory/until.h"

namespace towline {

/// The checksum of a payload, as docs/internals/wire-format.md defines it. Threads may add its chunks in any
/// order.
class Checksum {
 public:
  static std::uint64_t of(const Layout& layout);
  /// Throws kCorrupt if the two differ.
  static void compare(std::uint64_t at_source, std::uint64_t at_destination);

  /// `chunk` must start at a multiple of 256 KiB, and end at one or with the payload. May wait for a GPU.
  void add(const Layout& layout, Range chunk, const Until& until = {});
  /// Never zero.
  std::uint64_t value() const { return sum_ | 1U; }

 private:
  std::atomic<std::uint64_t> sum_ = 0;
};

}  // namespace towline
