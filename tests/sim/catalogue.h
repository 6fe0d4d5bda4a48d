#pragma once

#include <deque>

#include "memory.h"

namespace towline::sim {

/// Ends the metadata of an item at which no fault of a device is aimed.
constexpr char kSparedMark = '!';

/// What all callers have sent, by which each judges what it receives.
struct Catalogue {
  struct Version {
    /// Its key, or its content.
    std::string name;
    std::uint64_t pages = 0;
    std::uint64_t reads = 0;
  };

  /// A version's number is its place here, and the metadata of its item.
  std::vector<Version> versions = std::vector<Version>(kFillers);
  /// The latest version of each name.
  std::map<std::string, std::uint64_t> latest{};
  /// When each key last became ready at each host.
  std::map<std::pair<std::string, std::size_t>, Time> ready{};
  /// Cancelled keys and groups stay so, and callers move on to new ones.
  std::uint64_t first_key = 0;
  std::uint64_t first_group = 0;
  /// They last to the end of the run, so that a late byte is found there.
  std::deque<Buffer> buffers{};

  std::uint64_t version_of(const std::string& name, std::uint64_t pages, bool is_new = true) {
    std::uint64_t& number = latest[name];
    if (is_new || number == 0) {
      number = versions.size();
      versions.push_back({name, pages});
    }
    return number;
  }

  Buffer& buffer(std::uint64_t version, std::uint64_t count, std::uint64_t unit = kPage) {
    return buffers.emplace_back(version, count, unit);
  }

  void check_free_buffers() const {
    for (const Buffer& one : buffers)
      require(!one.is_free() || one.holds(kFree), "promise 1: no byte lands after the final status");
  }
};

}  // namespace towline::sim
