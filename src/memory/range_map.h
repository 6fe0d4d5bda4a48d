#pragma once

#include <algorithm>
#include <vector>

#include "memory/range.h"

namespace towline {

/// Gives addresses a value. It is made once, and then searched for each piece of a layout.
template <class Value>
class RangeMap {
 public:
  struct Entry {
    Range range;
    Value value;
  };

  RangeMap() = default;
  /// They may overlap. Those that touch and have one value become one.
  explicit RangeMap(std::vector<Entry> entries) {
    std::ranges::sort(entries, {}, [](const Entry& entry) { return entry.range.offset; });
    for (Entry& entry : entries) {
      Entry* last = entries_.empty() ? nullptr : &entries_.back();
      if (last != nullptr && entry.range.end() <= last->range.end()) continue;
      if (last != nullptr && entry.range.offset <= last->range.end() && entry.value == last->value) {
        last->range.length = entry.range.end() - last->range.offset;
      } else {
        entries_.push_back(std::move(entry));
      }
    }
  }

  /// Both their starts and their ends rise.
  const std::vector<Entry>& entries() const { return entries_; }

  /// The one that has the start of `range` and reaches furthest, or null. Most pieces lie where the one
  /// before did, so `latest` is tried first.
  const Entry* find(Range range, const Entry* latest = nullptr) const {
    if (latest != nullptr && latest->range.contains(range)) return latest;
    const auto after = std::ranges::upper_bound(entries_, range.offset, {},
                                                [](const Entry& entry) { return entry.range.offset; });
    return after != entries_.begin() && after[-1].range.contains({range.offset, 1}) ? &after[-1] : nullptr;
  }

  /// Calls `visit(value, part)` for the parts of `range`, of which there may be several only with
  /// `may_split`. Returns what is left of it from the first address that has no value.
  template <class Visit>
  Range walk(Range range, bool may_split, const Entry*& latest, const Visit& visit) const {
    while (range.length > 0) {
      latest = find(range, latest);
      if (latest == nullptr || (!may_split && !latest->range.contains(range))) break;
      const Range part{range.offset, std::min(range.length, latest->range.end() - range.offset)};
      visit(latest->value, part);
      range = {part.end(), range.length - part.length};
    }
    return range;
  }

 private:
  std::vector<Entry> entries_;
};

}  // namespace towline
