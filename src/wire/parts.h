// What the messages of several transports have in common.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "memory/export.h"
#include "memory/stretches.h"

namespace towline::wire {

/// Chosen by the side that asks, and never used twice in a session.
using RequestId = std::uint64_t;

/// An `Export` as a reader sees it. A reader that does not know its kind has the payload sent instead.
struct RemoteRegion {
  Range addresses{};
  /// Names the export until it is retired.
  std::uint64_t id = 0;
  std::uint8_t kind = 0;
  /// Only the backend of that kind understands them.
  std::string bytes{};

  bool is(Export::Kind known) const { return kind == static_cast<std::uint8_t>(known); }
  auto fields() { return std::tie(addresses, id, kind, bytes); }
};

/// Both their starts and their ends rise.
using RemoteKeys = std::vector<RemoteRegion>;

RemoteRegion remote_region(const Export& exported);
RemoteKeys remote_keys(const ExportSet& exports);
/// The one that has `address` and reaches furthest. Throws kRefused if none has it.
const RemoteRegion& region_at(const RemoteKeys& keys, std::uint64_t address);

/// How the source has answered for a chunk, on any data connection.
enum class Answer : std::uint8_t {
  kLeaseEnded,
  kHeld,
  kUnreadable,  ///< Its GPU has failed. A Deny gives the cause.
  kLent,        ///< The bytes are the source's own pages. They count once a later answer is kHeld.
};

}  // namespace towline::wire
