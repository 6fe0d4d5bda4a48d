#pragma once

#include <cstdint>
#include <string>

#include "towline/tensor.h"

namespace towline {

constexpr std::size_t kMaxDimensions = 64;
/// No tensor or item is larger, so sums and roundings of sizes cannot overflow.
constexpr std::uint64_t kMaxBytes = std::uint64_t{1} << 56U;

/// The size of a dense tensor. Throws kInvalidArgument for a bad dtype or shape.
std::uint64_t dense_bytes(DType dtype, const Shape& shape);

/// Where `page_dim` points. Throws kInvalidArgument if it is out of range.
std::size_t paged_axis(const Tensor& tensor);

/// The tensor's strides, filled in if it is dense.
std::vector<std::int64_t> strides_of(const Tensor& tensor);

/// True if its elements follow each other without gaps, in order.
bool is_row_major(const Tensor& tensor);

/// False only if no two elements share an address.
bool may_overlap_itself(const Tensor& tensor);

/// Such as "bfloat16[256, 3584]".
std::string describe(DType dtype, const Shape& shape);

}  // namespace towline
