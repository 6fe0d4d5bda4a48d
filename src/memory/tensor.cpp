#include "memory/tensor.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"

namespace towline {
namespace {

struct NamedType {
  std::string_view name;
  DType dtype;
};

// A type's first name is its own; later ones are aliases.
constexpr auto kTypes = std::to_array<NamedType>({
    {"int8", {0, 8}},
    {"int16", {0, 16}},
    {"int32", {0, 32}},
    {"int64", {0, 64}},
    {"uint8", {1, 8}},
    {"uint16", {1, 16}},
    {"uint32", {1, 32}},
    {"uint64", {1, 64}},
    {"float16", {2, 16}},
    {"float32", {2, 32}},
    {"float64", {2, 64}},
    {"bfloat16", {4, 16}},
    {"complex32", {5, 32}},
    {"complex64", {5, 64}},
    {"complex128", {5, 128}},
    {"bool", {6, 8}},
    {"float8_e3m4", {7, 8}},
    {"float8_e4m3", {8, 8}},
    {"float8_e4m3b11fnuz", {9, 8}},
    {"float8_e4m3fn", {10, 8}},
    {"float8_e4m3fnuz", {11, 8}},
    {"float8_e5m2", {12, 8}},
    {"float8_e5m2fnuz", {13, 8}},
    {"float8_e8m0fnu", {14, 8}},
    {"float4_e2m1fn_x2", {17, 8}},
    {"bf16", {4, 16}},
    {"fp16", {2, 16}},
    {"half", {2, 16}},
    {"fp32", {2, 32}},
    {"fp64", {2, 64}},
    {"double", {2, 64}},
});

std::string shape_text(const Shape& shape) {
  std::string text;
  for (const std::int64_t extent : shape) add_to_list(text, std::to_string(extent));
  return '[' + text + ']';
}

}  // namespace

DType DType::parse(std::string_view name) {
  std::string wanted = fold(name);
  if (wanted.starts_with("torch.")) wanted.erase(0, 6);
  const auto* found = std::ranges::find(kTypes, wanted, &NamedType::name);
  if (found == kTypes.end()) {
    fail(Code::kInvalidArgument, "the dtype ", quote(name),
         " is not one that Towline moves, such as uint8, int64, float32, bfloat16 or float8_e4m3fn");
  }
  return found->dtype;
}

std::string_view DType::name() const {
  const auto* found = std::ranges::find(kTypes, *this, &NamedType::dtype);
  if (found == kTypes.end()) {
    fail(Code::kInvalidArgument, "DLPack type ", +code, " of ", +bits,
         " bits is not a dtype that Towline moves");
  }
  return found->name;
}

Shape Tensor::paged_shape() const {
  Shape moving = shape;
  if (pages) moving[paged_axis(*this)] = std::ssize(*pages);
  return moving;
}

std::uint64_t Tensor::nbytes() const { return dense_bytes(dtype, pages ? paged_shape() : shape); }

std::size_t paged_axis(const Tensor& tensor) {
  const std::int64_t rank = std::ssize(tensor.shape);
  if (tensor.page_dim < -rank || tensor.page_dim >= rank) {
    fail(Code::kInvalidArgument, "pages lie along dimension ", tensor.page_dim, ", but the tensor has ", rank,
         " dimensions");
  }
  return static_cast<std::size_t>(tensor.page_dim < 0 ? tensor.page_dim + rank : tensor.page_dim);
}

std::uint64_t dense_bytes(DType dtype, const Shape& shape) {
  dtype.name();
  if (shape.size() > kMaxDimensions) {
    fail(Code::kInvalidArgument, "a shape has ", shape.size(), " dimensions; the limit is ", kMaxDimensions);
  }
  // Zeros are left out of the product so that the strides of an empty tensor cannot overflow either.
  std::uint64_t bytes = dtype.size();
  bool empty = false;
  for (const std::int64_t extent : shape) {
    if (extent < 0) {
      fail(Code::kInvalidArgument, "the shape ", shape_text(shape), " has a negative dimension");
    }
    empty = empty || extent == 0;
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(extent, 1), &bytes) || bytes > kMaxBytes) {
      fail(Code::kInvalidArgument, "the shape ", shape_text(shape), " is too large for any memory");
    }
  }
  return empty ? 0 : bytes;
}

std::vector<std::int64_t> strides_of(const Tensor& tensor) {
  if (!tensor.strides.empty()) {
    if (tensor.strides.size() == tensor.shape.size()) return tensor.strides;
    fail(Code::kInvalidArgument, "a tensor has ", tensor.shape.size(), " dimensions but ",
         tensor.strides.size(), " strides");
  }
  std::vector<std::int64_t> strides(tensor.shape.size());
  auto stride = static_cast<std::int64_t>(tensor.dtype.size());
  for (std::size_t axis = strides.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(tensor.shape[axis], 1);
  }
  return strides;
}

bool is_row_major(const Tensor& tensor) {
  if (tensor.strides.size() != tensor.shape.size()) return tensor.strides.empty();
  std::uint64_t inside = tensor.dtype.size();
  for (std::size_t axis = tensor.shape.size(); axis-- > 0; inside *= tensor.shape[axis]) {
    if (static_cast<std::uint64_t>(tensor.strides[axis]) != inside && tensor.shape[axis] != 1) return false;
  }
  return true;
}

bool may_overlap_itself(const Tensor& tensor) {
  if (is_row_major(tensor) || tensor.nbytes() == 0) return false;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> axes;
  const auto strides = strides_of(tensor);
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    const auto stride = static_cast<std::uint64_t>(strides[axis]);
    if (tensor.shape[axis] > 1) axes.emplace_back(strides[axis] < 0 ? -stride : stride, tensor.shape[axis]);
  }
  std::ranges::sort(axes);
  std::uint64_t span = tensor.dtype.size();
  for (const auto& [stride, count] : axes) {
    if (stride < span) return true;
    span += stride * (count - 1);
  }
  return false;
}

std::string describe(DType dtype, const Shape& shape) { return cat(dtype.name(), shape_text(shape)); }

}  // namespace towline
