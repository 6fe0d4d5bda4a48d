// The part of an item that a reader asks for.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::parts {

struct Excerpt {
  std::shared_ptr<const Manifest> manifest;
  Layout layout;
  /// For each of its tensors, where that ends in the whole payload and here.
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ends;
};

/// Both throw kInvalidArgument for a path that names no tensor, and for an index out of range.
Excerpt excerpt(const State& state, const Manifest& whole, std::vector<Tensor> tensors, const Choice& choice);
/// Gives the lease its manifest, layout and checksum.
void choose(State& state, Lease& lease);

}  // namespace towline::protocol::parts
