#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "towline/tensor.h"

namespace towline {

/// Caps the positions in one list, and in all the lists of a grant, so that it fits in a frame.
constexpr std::size_t kMaxPositions = std::size_t{1} << 22U;

/// Caps the positions that one call lists for all its tensors. A short request must not make a source build a
/// long list for each.
constexpr std::size_t kMaxListedPositions = 4 * kMaxPositions;

/// Positions along an axis. All the layers of a cache share one list.
struct Positions {
  explicit Positions(std::vector<std::uint32_t> positions);

  std::vector<std::uint32_t> values;
  std::uint32_t lowest = 0;
  std::uint32_t highest = 0;
};

/// `count` places, `stride` bytes apart: the first ones, or those in `list`.
struct Axis {
  std::uint64_t count = 0;
  std::int64_t stride = 0;
  std::shared_ptr<const Positions> list{};

  /// Addresses wrap on purpose, so that a negative stride is a plain addition.
  std::uint64_t span(std::uint64_t places) const { return static_cast<std::uint64_t>(stride) * places; }
  std::uint64_t offset(std::uint64_t index) const { return span(list ? list->values[index] : index); }
};

/// The elements of a tensor that move, once its pages and a selection have been applied.
struct View {
  std::uint64_t base = 0;
  DType dtype{};
  std::vector<Axis> axes{};
  int device = kHost;

  Shape shape() const;
};

/// Throws kInvalidArgument if a page or the selection is out of range. Tensors that share their pages share
/// their lists in the result, so the work and the memory do not grow with layers times pages.
std::vector<View> views_of(const std::vector<Tensor>& tensors, const Selection& selection = {});

/// The same with a selection for each tensor.
std::vector<View> views_of(const std::vector<Tensor>& tensors, std::span<const Selection* const> selections);

/// The checks of a selection that need no tensor. Throws kInvalidArgument.
void check_selection(const Selection& selection);

}  // namespace towline
