#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "protocol/context.h"
#include "protocol/offers.h"
#include "protocol/pulls.h"
#include "protocol/regions.h"

namespace towline::protocol {

/// The target's side of reads and writes by address. A read becomes an item with one lease, and a write
/// becomes a pull into the region.
class RawRequests {
 public:
  /// Caps the notes that nobody has taken.
  static constexpr std::size_t kMaxNotes = 65536;
  static constexpr std::uint64_t kMaxNoteBytes = 64 * kMiB;

  RawRequests(Duration max_lease, Regions& regions, Offers& offers, Pulls& pulls, Context& context)
      : max_lease_(max_lease), regions_(regions), offers_(offers), pulls_(pulls), context_(context) {}

  /// These two throw kRefused if the request's id is in use.
  void on_read(SessionId session, const wire::Read& read);
  void on_write(SessionId session, wire::Abilities abilities, wire::Write write);
  void on_revoke(RemoteRequestId claim);
  void on_session_closed(SessionId session, const Error& why);
  /// False if the pull was not a write's.
  bool on_pull_ended(OpId op, const Outcome& outcome);

  /// Refuses further requests.
  void drain() { closing_ = true; }
  std::vector<Note> take_notes();

 private:
  /// Makes an operation of the node's own for the pieces. Throws if they cannot be used.
  OpId open(const std::vector<Range>& pieces, Right right);
  void land(RemoteRequestId claim, wire::Abilities abilities, wire::Write& write);
  void keep(std::vector<Note> notes);
  void answer(RemoteRequestId claim, const Outcome& outcome, std::uint64_t oldest_region = 0);

  Duration max_lease_;
  Regions& regions_;
  Offers& offers_;
  Pulls& pulls_;
  Context& context_;
  bool closing_ = false;
  std::map<RemoteRequestId, OpId> landings_;
  std::unordered_map<OpId, RemoteRequestId> claims_;
  std::vector<Note> notes_;
  std::uint64_t note_bytes_ = 0;
};

}  // namespace towline::protocol
