#pragma once

#include <list>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "base/clock.h"

namespace towline {

/// Remembers a value for each of the latest keys, for a while.
template <class Value>
class ExpiringMap {
 public:
  static constexpr std::size_t kCapacity = 65536;

  explicit ExpiringMap(Duration lifetime) : lifetime_(lifetime) {}

  void put(std::string key, Value value, Time now) {
    erase(key);
    while (!lines_.empty() && (lines_.size() >= kCapacity || lines_.front().expires <= now)) {
      erase(lines_.front().key);
    }
    lines_.push_back({std::move(key), std::move(value), now + lifetime_});
    index_.emplace(lines_.back().key, std::prev(lines_.end()));
  }

  const Value* find(std::string_view key, Time now) const {
    const auto found = index_.find(key);
    return found != index_.end() && found->second->expires > now ? &found->second->value : nullptr;
  }

  void erase(std::string_view key) {
    if (const auto found = index_.extract(key)) lines_.erase(found.mapped());
  }

 private:
  struct Line {
    std::string key;
    Value value;
    Time expires;
  };
  Duration lifetime_;
  std::list<Line> lines_;
  std::unordered_map<std::string_view, typename std::list<Line>::iterator> index_;
};

}  // namespace towline
