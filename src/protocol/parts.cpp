#include "protocol/parts.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/safeguard.h"
#include "memory/tensor.h"

namespace towline::protocol::parts {
namespace {

// Calls `visit` for a name, and then for each shorter path that leads to it. Python nests no deeper.
template <class Visit>
void for_each_path(std::string_view name, const Visit& visit) {
  for (std::size_t depth = 0; depth <= kMaxDimensions; ++depth) {
    visit(name);
    const std::size_t slash = name.rfind('/');
    if (slash == std::string_view::npos) return;
    name = name.substr(0, slash);
  }
}

// The key of a dict as its owner wrote it, where `step` is that key in a path.
std::string unescaped(std::string_view step) {
  std::string key;
  for (std::size_t at = 0; at < step.size(); ++at) {
    const auto code = step[at] == '%' ? to_integer(step.substr(at + 1, 2), 16) : std::nullopt;
    key += code ? static_cast<char>(*code) : step[at];
    at += code ? 2 : 0;
  }
  return key;
}

// The share of two names that their common start and end make up. Unlike an edit distance, it takes linear
// time.
double likeness(std::string_view one, std::string_view other) {
  const auto is_same = [](unsigned char left, unsigned char right) { return (left | 32U) == (right | 32U); };
  const auto start = static_cast<std::size_t>(std::ranges::mismatch(one, other, is_same).in1 - one.begin());
  const auto rest = static_cast<std::ptrdiff_t>(std::min(one.size(), other.size()) - start);
  const auto end =
      std::mismatch(one.rbegin(), one.rbegin() + rest, other.rbegin(), is_same).first - one.rbegin();
  return static_cast<double>(start + static_cast<std::size_t>(end)) /
         static_cast<double>(std::max({one.size(), other.size(), std::size_t{1}}));
}

[[noreturn]] void refuse_path(const Manifest& manifest, const std::string& path) {
  std::string_view nearest;
  double best = -1;
  for (const TensorSpec& spec : manifest.tensors) {
    for_each_path(spec.name, [&](std::string_view known) {
      if (const double score = likeness(known, path); score > best)
        std::tie(best, nearest) = std::pair(score, known);
    });
  }
  fail(Code::kInvalidArgument, Reason::kMismatch, "the item has no tensor at or under ", quote(path),
       nearest.empty()
           ? hint("it has no tensors with names, so leave the paths out")
           : hint("the nearest is ", quote(nearest), ". Plain values always come, and are not named"));
}

// For each tensor its selection, or null if it is left out.
std::vector<const Selection*> selections_of(const Manifest& manifest, const Choice& choice) {
  std::vector<const Selection*> selections(manifest.tensors.size(),
                                           choice.only.empty() ? &choice.select : nullptr);
  if (choice.only.empty()) return selections;
  std::unordered_map<std::string_view, std::pair<const Selection*, bool>> wanted;
  for (const Part& part : choice.only) {
    const Selection*& selection = wanted.try_emplace(part.path, &choice.select, false).first->second.first;
    if (!part.select.empty()) selection = &part.select;
  }
  // A name stands for a key that has a "/" only if it is no path.
  std::unordered_set<std::string_view> exact;
  for (const TensorSpec& spec : manifest.tensors) {
    for_each_path(spec.name, [&](std::string_view path) {
      if (wanted.contains(path)) exact.insert(path);
    });
  }
  for (std::size_t index = 0; index < selections.size(); ++index) {
    for_each_path(manifest.tensors[index].name, [&](std::string_view path) {
      auto found = wanted.find(path);
      if (found == wanted.end() && path.find('%') != std::string_view::npos) {
        if (const std::string key = unescaped(path); !exact.contains(key)) found = wanted.find(key);
      }
      if (found == wanted.end()) return;
      found->second.second = true;
      if (selections[index] == nullptr) selections[index] = found->second.first;
    });
  }
  for (const Part& part : choice.only) {
    if (!wanted.at(part.path).second) refuse_path(manifest, part.path);
  }
  return selections;
}

// Tensors stay tied if they have the same selection as the first of them that is read.
Ties ties_among(const Ties& whole, const std::vector<std::size_t>& chosen,
                const std::vector<const Selection*>& selections) {
  Ties ties;
  std::unordered_map<std::uint32_t, std::uint32_t> firsts;
  for (std::uint32_t index = 0; index < chosen.size() && !whole.empty(); ++index) {
    const std::uint32_t first = firsts.try_emplace(whole[chosen[index]], index).first->second;
    const bool is_same = selections[first] == selections[index] || *selections[first] == *selections[index];
    ties.push_back(is_same || TOWLINE_WITHOUT(ties_of_a_part) ? first : index);
  }
  return ties;
}

}  // namespace

Excerpt excerpt(const State& state, const Manifest& whole, std::vector<Tensor> tensors,
                const Choice& choice) {
  std::vector<const Selection*> selections = selections_of(whole, choice);
  const auto manifest = std::make_shared<Manifest>(Manifest{{}, whole.metadata});
  Excerpt part{manifest, {}, {}};
  std::vector<std::size_t> chosen;
  std::uint64_t end = 0;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    end += dense_bytes(tensors[index].dtype, whole.tensors[index].shape);
    if (selections[index] == nullptr) continue;
    std::swap(tensors[chosen.size()], tensors[index]);
    chosen.push_back(index);
    part.ends.emplace_back(end, 0);
  }
  tensors.resize(chosen.size());
  std::erase(selections, nullptr);
  const std::vector<View> views = views_of(tensors, selections);
  std::uint64_t size = 0;
  for (std::size_t index = 0; index < views.size(); ++index) {
    manifest->tensors.push_back({std::move(tensors[index].name), views[index].dtype, views[index].shape()});
    part.ends[index].second = size += dense_bytes(views[index].dtype, manifest->tensors.back().shape);
  }
  manifest->ties = ties_among(whole.ties, chosen, selections);
  part.layout = state.items.pool()->locate(Layout::of_views(views));
  return part;
}

void choose(State& state, Lease& lease) {
  const Item& item = *lease.item;
  if (lease.choice.is_whole()) {
    lease.manifest = item.manifest;
    lease.checksum = item.checksum;
    lease.layout = item.layout;
    return;
  }
  if (!item.manifest || (lease.offer != nullptr && lease.offer->verb == Verb::kRelay))
    fail(Code::kInvalidArgument, "that can only be read whole");
  Excerpt part = excerpt(state, *item.manifest, state.items.tensors_of(item), lease.choice);
  lease.manifest = std::move(part.manifest);
  lease.checksum = 0;
  lease.layout = std::move(part.layout);
  if (item.unwritten > 0) lease.ends = std::move(part.ends);
}

}  // namespace towline::protocol::parts
