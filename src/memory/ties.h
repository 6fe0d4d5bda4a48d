// Tensors that are one view under several names, as a model's tied weights are.
#pragma once

#include <cstdint>
#include <vector>

#include "towline/tensor.h"

namespace towline {

/// For each tensor, the index of the first that is the same view. Empty if no two are.
using Ties = std::vector<std::uint32_t>;

Ties ties_of(const std::vector<Tensor>& tensors);

/// False for all but the first name of a view.
inline bool is_first_name(const Ties& ties, std::size_t index) {
  return ties.empty() || ties[index] == index;
}

}  // namespace towline
