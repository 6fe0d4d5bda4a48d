#pragma once

#include <vector>

#include "towline/tensor.h"

namespace towline {

/// Throws kInvalidArgument if a tensor is read-only, or two elements of `out` are seen to share memory:
/// through a stride, a page named twice, or a tensor named twice. Tensors may interleave.
void check_destination(const std::vector<Tensor>& out);

}  // namespace towline
