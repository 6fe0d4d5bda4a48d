#pragma once

// TOWLINE_WITHOUT(name) marks a safeguard. It is false, except in the build of tests/python/safeguards.py,
// which removes each safeguard in turn and sees that a test then fails.

#ifdef TOWLINE_REMOVABLE_SAFEGUARDS
#include <cstdlib>
#include <string_view>

namespace towline {

inline bool is_removed(std::string_view safeguard) {
  static const char* const removed = std::getenv("REMOVED_SAFEGUARD");
  return removed != nullptr && safeguard == removed;
}

}  // namespace towline

#define TOWLINE_WITHOUT(name) ::towline::is_removed(#name)
#else
#define TOWLINE_WITHOUT(name) false
#endif
