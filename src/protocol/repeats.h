#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "base/safeguard.h"
#include "protocol/pulls.h"
#include "protocol/shelf.h"

namespace towline::protocol {

/// Finds out whether a push repeats the bytes that its key already has. It asks the sender for a checksum,
/// and copies nothing. A comparison goes on if the delivery is taken meanwhile.
class Repeats {
 public:
  /// The bytes that came first: their checksum if it is known, or else a full parcel or a returned item.
  struct Earlier {
    std::uint64_t checksum = 0;
    OpId parcel = 0;
    OpId returned = 0;
  };

  Repeats(Shelf& shelf, Pulls& pulls, Context& context) : shelf_(shelf), pulls_(pulls), context_(context) {}

  /// Throws kUnavailable if too many are under way, or nothing is left of the earlier bytes.
  void compare(RemoteRequestId claim, OpId push, wire::Abilities abilities, Earlier earlier);
  bool contains(RemoteRequestId claim) const { return ops_.contains(claim); }
  /// For a comparison that has ended: the announcement that waits for it, unless it was stopped.
  std::optional<RemoteRequestId> conclude(OpId op);
  void stop(RemoteRequestId claim);
  void stop_all(SessionId session);

 private:
  Shelf& shelf_;
  Pulls& pulls_;
  Context& context_;
  std::map<RemoteRequestId, OpId> ops_;
  std::unordered_map<OpId, RemoteRequestId> claims_;
};

/// Whether it takes a checksum to tell that two such items have the same bytes.
inline bool needs_checksum(const std::string& content, const Manifest& manifest) {
  return !TOWLINE_WITHOUT(comparing_repeats) && content.empty() && manifest.payload_bytes() > 0;
}

/// For a push whose key has another item.
Error key_in_use(std::string_view difference);

}  // namespace towline::protocol
