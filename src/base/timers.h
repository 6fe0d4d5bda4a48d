#pragma once

#include <map>
#include <optional>
#include <set>
#include <utility>

#include "base/clock.h"

namespace towline {

/// At most one deadline for each key, in logarithmic time. Reads no clock.
template <class Key>
class Timers {
 public:
  void set(const Key& key, Time when) {
    clear(key);
    by_key_.emplace(key, when);
    by_time_.emplace(when, key);
  }

  void clear(const Key& key) {
    if (auto entry = by_key_.extract(key)) by_time_.erase({entry.mapped(), key});
  }

  Time next() const { return by_time_.empty() ? kNever : by_time_.begin()->first; }

  /// Removes and returns the earliest key that is due.
  std::optional<Key> pop(Time now) {
    if (next() > now) return std::nullopt;
    Key key = by_time_.begin()->second;
    clear(key);
    return key;
  }

 private:
  std::map<Key, Time> by_key_;
  std::set<std::pair<Time, Key>> by_time_;
};

}  // namespace towline
