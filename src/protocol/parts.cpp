#include "protocol/parts.h"

#include <algorithm>
#include <unordered_map>

#include "memory/tensor.h"

namespace towline::protocol {

// A part grows tensor by tensor.
std::uint64_t Lease::unwritten() const {
  if (ends.empty()) return item->unwritten;
  const auto next = std::ranges::upper_bound(ends, item->ready(), {}, [](auto both) { return both.first; });
  return layout.size() - (next == ends.begin() ? 0 : next[-1].second);
}

namespace parts {
namespace {

// For each tensor, whether one of the paths is its name or leads to it.
std::vector<bool> named_by(const Manifest& manifest, const std::vector<std::string>& paths) {
  std::vector<bool> named(manifest.tensors.size(), paths.empty());
  std::unordered_map<std::string_view, bool> was_found;
  for (const std::string& path : paths) was_found[path] = false;
  for (std::size_t index = 0; index < named.size() && !paths.empty(); ++index) {
    std::string_view name = manifest.tensors[index].name;
    // Python nests no deeper.
    for (std::size_t depth = 0; depth <= kMaxDimensions; ++depth) {
      if (const auto path = was_found.find(name); path != was_found.end()) named[index] = path->second = true;
      const std::size_t slash = name.rfind('/');
      if (slash == std::string_view::npos) break;
      name = name.substr(0, slash);
    }
  }
  for (const std::string& path : paths) {
    if (!was_found[path]) fail(Code::kInvalidArgument, "the item has no tensor at or under ", quote(path));
  }
  return named;
}

}  // namespace

void choose(State& state, Lease& lease) {
  const Item& item = *lease.item;
  if (lease.select.empty() && lease.only.empty()) {
    lease.manifest = item.manifest;
    lease.checksum = item.checksum;
    lease.layout = item.layout;
    return;
  }
  const std::vector<bool> is_named = named_by(*item.manifest, lease.only);
  std::vector<Tensor> tensors;
  std::vector<std::uint64_t> ends;
  std::uint64_t end = 0;
  for (std::size_t index = 0; const Tensor& tensor : state.items.tensors_of(item)) {
    end += dense_bytes(tensor.dtype, item.manifest->tensors[index].shape);
    if (!is_named[index++]) continue;
    tensors.push_back(tensor);
    ends.push_back(end);
  }
  const std::vector<View> views = views_of(tensors, lease.select);
  const auto part = std::make_shared<Manifest>(
      lease.only.empty() ? *item.manifest : Manifest::of(tensors, item.manifest->metadata));
  std::uint64_t size = 0;
  for (std::size_t index = 0; index < views.size(); ++index) {
    size += dense_bytes(views[index].dtype, part->tensors[index].shape = views[index].shape());
    if (item.unwritten > 0) lease.ends.emplace_back(ends[index], size);
  }
  lease.manifest = part;
  lease.checksum = 0;
  lease.layout = state.items.pool()->locate(Layout::of_views(views));
}

}  // namespace parts
}  // namespace towline::protocol
