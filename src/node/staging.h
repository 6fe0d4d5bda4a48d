// What a caller's thread does before an item can be offered: waiting for room, and copying into it.
#pragma once

#include <functional>

#include "node/runtime.h"

namespace towline {

/// Waits for `op`. An interrupt cancels it, though it may yet turn out to have succeeded.
Item await(const Op& op, const Interrupt& interrupt);

/// An uninitialised tensor in the pool.
Tensor allocate(Runtime& runtime, const Shape& shape, DType dtype, Duration timeout,
                const Interrupt& interrupt);

struct Staging {
  /// "put", "push" or "keep".
  std::string_view verb;
  protocol::Tag tag;
  bool copy;
  Duration timeout;
  const Interrupt& interrupt;
};

/// A copy of `item` in one slot of the pool.
Item duplicate(Runtime& runtime, Item item, const Staging& how);

/// Checks `item`, copies it into the pool if asked to, and passes it to `offer`.
Op stage(Runtime& runtime, Item item, const Staging& how, const std::function<Op(Runtime::Staged)>& offer);

}  // namespace towline
