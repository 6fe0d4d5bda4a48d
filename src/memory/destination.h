#pragma once

#include <vector>

#include "towline/tensor.h"

namespace towline {

/// Throws kInvalidArgument if a tensor is read-only, or two elements of `out` share memory. Tensors may
/// interleave. They may also be tied, which `Manifest::check_fit` then holds against the item.
void check_destination(const std::vector<Tensor>& out);

}  // namespace towline
