#pragma once

#include "towline/options.h"

namespace towline {

constexpr unsigned kMaxStreams = 16;

/// Checks every option, and replaces those left to the node (`threads`, `streams`) by its choice.
Options resolved(Options options);

}  // namespace towline
