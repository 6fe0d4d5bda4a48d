// Memory that is exposed by address: its users, and the target's side of reads and writes. A peer's read is a
// lease on an item of the pieces, and its write is a pull into one.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::regions {

/// Caps the notes that nobody has taken.
constexpr std::size_t kMaxNotes = 65536;
constexpr std::uint64_t kMaxNoteBytes = 64 * kMiB;

/// Throws kInvalidArgument unless all of the item is exposed with its right. `whose` is for the message.
void check(const State& state, Item& item, std::string_view whose);
/// Returns the users of the items that `removed` has left without memory, for the caller to stop. The
/// operation finishes once those items have ended, and `on_quiet` has been called `op.number` more times.
std::vector<Id> withdraw(State& state, Operation& op, Range removed);
void on_quiet(State& state, OpId withdrawal);

/// These two throw kRefused if the request's id is in use.
void on_read(State& state, Session& session, wire::Read& read);
void on_write(State& state, Session& session, wire::Write& write);
void on_permit(State& state, Session& session, std::uint64_t until);
void on_revoke(State& state, const Session& session, const wire::Revoke& revoke);
/// No further byte of a peer's write will land.
void on_landed(State& state, Operation& op, const Outcome& outcome);

void queue_notes(State& state, std::vector<Note>& notes);
std::vector<Note> take_notes(State& state);

}  // namespace towline::protocol::regions
