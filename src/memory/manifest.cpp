#include "memory/manifest.h"

#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "base/safeguard.h"
#include "memory/tensor.h"
#include "towline/options.h"

namespace towline {
namespace {

// What GPU kernels and vector loads expect of a tensor's first element.
constexpr std::uint64_t kTensorAlignment = 256;

std::uint64_t aligned(std::uint64_t offset) {
  return (offset + kTensorAlignment - 1) / kTensorAlignment * kTensorAlignment;
}

}  // namespace

std::string place_of(const std::string& name) { return name.empty() ? "the top level" : quote(name); }

Manifest Manifest::of(const std::vector<Tensor>& tensors, std::string metadata) {
  Manifest manifest{{}, std::move(metadata)};
  manifest.tensors.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    manifest.tensors.push_back({tensor.name, tensor.dtype, tensor.paged_shape()});
  }
  manifest.check();
  manifest.ties = ties_of(tensors);
  return manifest;
}

void Manifest::check() const {
  if (tensors.size() > kMaxTensors) {
    fail(Code::kInvalidArgument, "the item has ", tensors.size(), " tensors; the limit is ", kMaxTensors);
  }
  if (!ties.empty() && ties.size() != tensors.size()) {
    fail(Code::kInvalidArgument, "the item has ", tensors.size(), " tensors, but ties for ", ties.size());
  }
  std::unordered_set<std::string_view> names;
  std::uint64_t payload = 0;
  for (const TensorSpec& spec : tensors) {
    if (tensors.size() > 1 && !names.insert(spec.name).second) {
      fail(Code::kInvalidArgument, "two tensors of the item have the name ", quote(spec.name));
    }
    payload += dense_bytes(spec.dtype, spec.shape);
    if (payload > kMaxBytes) fail(Code::kInvalidArgument, "the item is too large for any memory");
  }
  if (const std::uint64_t described = described_bytes(); described > kMaxManifestBytes) {
    fail(Code::kInvalidArgument, "the item's plain values, names and shapes take ", described,
         " bytes; the limit is ", format_size(kMaxManifestBytes),
         ", so send large values as tensors or bytes");
  }
}

std::uint64_t Manifest::payload_bytes() const {
  std::uint64_t bytes = 0;
  for (const TensorSpec& spec : tensors) bytes += dense_bytes(spec.dtype, spec.shape);
  return bytes;
}

std::uint64_t Manifest::described_bytes() const {
  std::uint64_t bytes = metadata.size();
  for (const TensorSpec& spec : tensors) bytes += spec.name.size() + spec.shape.size() * sizeof(std::int64_t);
  return bytes;
}

std::uint64_t Manifest::placed_bytes() const {
  std::uint64_t bytes = 0;
  for (const TensorSpec& spec : tensors) bytes = aligned(bytes) + dense_bytes(spec.dtype, spec.shape);
  return bytes;
}

std::vector<Range> Manifest::placement() const {
  std::vector<Range> ranges;
  ranges.reserve(tensors.size());
  for (const TensorSpec& spec : tensors) {
    ranges.push_back(
        {ranges.empty() ? 0 : aligned(ranges.back().end()), dense_bytes(spec.dtype, spec.shape)});
  }
  return ranges;
}

std::vector<Tensor> Manifest::place(char* base, int device, const std::shared_ptr<void>& owner) const {
  std::vector<Tensor> placed;
  placed.reserve(tensors.size());
  std::uint64_t offset = 0;
  for (const TensorSpec& spec : tensors) {
    placed.push_back({.data = base + offset,
                      .dtype = spec.dtype,
                      .shape = spec.shape,
                      .owner = owner,
                      .name = spec.name,
                      .device = device});
    offset = aligned(offset + placed.back().nbytes());
  }
  return placed;
}

// Aligning a small block would take more than its size.
std::vector<Tensor> Manifest::allocate() const {
  constexpr std::uint64_t kAlignedFrom = 256 * kTensorAlignment;
  const std::uint64_t bytes = placed_bytes();
  const std::uint64_t slack = bytes > kAlignedFrom ? kTensorAlignment : 0;
  const std::shared_ptr<void> memory(::operator new(bytes + slack),
                                     [](void* block) { ::operator delete(block); });
  const auto base = reinterpret_cast<std::uint64_t>(memory.get());
  return place(reinterpret_cast<char*>(slack > 0 ? aligned(base) : base), kHost, memory);
}

std::vector<std::size_t> Manifest::match(const Manifest& out, std::string_view called) const {
  std::unordered_map<std::string_view, std::size_t> unmatched;
  for (std::size_t index = 0; index < out.tensors.size(); ++index) unmatched[out.tensors[index].name] = index;
  std::vector<std::size_t> order;
  for (const TensorSpec& spec : tensors) {
    const auto found = unmatched.extract(spec.name);
    const TensorSpec* twin = found ? &out.tensors[found.mapped()] : nullptr;
    if (twin == nullptr || twin->dtype != spec.dtype || twin->shape != spec.shape) {
      fail(Code::kInvalidArgument, Reason::kMismatch, "at ", place_of(spec.name), " the item has ",
           describe(spec.dtype, spec.shape), " but ", called, " has ",
           twin == nullptr ? "no tensor" : describe(twin->dtype, twin->shape));
    }
    order.push_back(found.mapped());
  }
  if (!unmatched.empty()) {
    fail(Code::kInvalidArgument, Reason::kMismatch, "at ",
         place_of(out.tensors[unmatched.begin()->second].name), " ", called,
         " has a tensor but the item has none");
  }
  return order;
}

void Manifest::check_fit(const Manifest& out) const {
  const std::vector<std::size_t> order = match(out);
  if (out.ties.empty() || TOWLINE_WITHOUT(ties_check)) return;
  std::unordered_map<std::uint32_t, std::size_t> first_to_land;
  for (std::size_t index = 0; index < order.size(); ++index) {
    const std::size_t first = first_to_land.try_emplace(out.ties[order[index]], index).first->second;
    if (first != index && (ties.empty() || ties[first] != ties[index])) {
      fail(Code::kInvalidArgument, Reason::kMismatch, "out's tensors at ", place_of(tensors[first].name),
           " and ", place_of(tensors[index].name),
           " share memory, but the item's are not tied; give each its own memory, or tie them at the source "
           "too");
    }
  }
}

}  // namespace towline
