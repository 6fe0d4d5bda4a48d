#pragma once

#include <span>

#include "memory/cursor.h"
#include "transport/verbs/keys.h"
#include "transport/verbs/nic.h"

namespace towline::verbs {

/// Cuts a copy into chains of READs. Neighbouring pages become one READ.
class Chains {
 public:
  /// The payload of `memory`, which must outlive the chains, from `offset`.
  struct Side {
    const KeyedMemory& memory;
    std::uint64_t offset;
  };

  Chains(Side from, Side to, std::uint64_t length) : from_(from, length), to_(to, length) {}

  std::uint64_t left() const { return to_.cursor.left(); }
  /// Fills the start of `reads`, for two NICs that have keys. Throws kRefused if memory lies outside the
  /// keys.
  std::span<Read> next(std::span<Read> reads, std::uint8_t from_nic, std::uint8_t to_nic);

 private:
  struct Walk {
    Walk(Side side, std::uint64_t length)
        : keys(side.memory.keys), cursor(side.memory.layout, {side.offset, length}) {}
    /// The next contiguous bytes that one key reaches, which is that of `region`.
    Range peek();

    const wire::RemoteKeys& keys;
    Cursor cursor;
    const wire::RemoteRegion* region = nullptr;
  };

  Walk from_;
  Walk to_;
};

}  // namespace towline::verbs
