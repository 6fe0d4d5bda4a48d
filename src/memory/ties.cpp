#include "memory/ties.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "memory/page_lists.h"
#include "memory/tensor.h"

namespace towline {
namespace {

// Equal for two tensors if they are the same view, whichever pages each names.
std::vector<std::int64_t> geometry_of(const Tensor& tensor) {
  std::vector<std::int64_t> numbers{
      reinterpret_cast<std::int64_t>(tensor.data), tensor.dtype.code, tensor.dtype.bits,
      tensor.pages ? static_cast<std::int64_t>(paged_axis(tensor)) : -1, std::ssize(tensor.shape)};
  const std::vector<std::int64_t> strides = strides_of(tensor);
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    numbers.insert(numbers.end(), {tensor.shape[axis], tensor.shape[axis] > 1 ? strides[axis] : 0});
  }
  return numbers;
}

}  // namespace

Ties ties_of(const std::vector<Tensor>& tensors) {
  if (tensors.size() < 2) return {};
  std::vector<const void*> starts;
  starts.reserve(tensors.size());
  for (const Tensor& tensor : tensors) starts.push_back(tensor.data);
  std::ranges::sort(starts);
  if (std::ranges::adjacent_find(starts) == starts.end()) return {};

  Ties ties(tensors.size());
  std::iota(ties.begin(), ties.end(), 0);
  PageLists lists;
  std::map<std::pair<const PageLists::List*, std::vector<std::int64_t>>, std::uint32_t> firsts;
  bool is_any_tied = false;
  for (std::uint32_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].nbytes() == 0) continue;
    ties[index] = firsts.try_emplace({lists.first_equal(tensors[index]), geometry_of(tensors[index])}, index)
                      .first->second;
    is_any_tied = is_any_tied || ties[index] != index;
  }
  return is_any_tied ? ties : Ties();
}

}  // namespace towline
