// A rank's part in a push that is passed from rank to rank.
//
// Where the push lands is offered as a growing item, and the next rank reads that with a get of its own, a
// *hop*. The last bytes become ready only when this rank's copy has been confirmed, so no rank succeeds with
// bytes that an earlier one could not vouch for. A rank whose hop fails or is slow starts again from the
// sender.
//
// A caller may change what it has taken. So unless the item is resident content, the rank has it only once
// its readers are done or have been cut off.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::relays {

/// Whether it is one under which a rank offers a push.
bool is_key(std::string_view key);
/// What a Progress says of an announcement.
std::uint64_t name_of(const State& state, const Sender& sender);
/// `sender` is null if the announcement has ended here.
void on_commit(State& state, Session& session, Sender* sender, wire::Commit& commit);
void end(State& state, Relay& relay);
void on_timer(State& state, Relay& relay);

/// Offers the resident content of a delivery that has room, and all of it once it is full.
void share(State& state, const Sender& sender);
/// Lets other ranks read what `pull` lands. True if it now reads from a rank, and not from the sender.
bool attach(State& state, Operation& pull, const Sender& sender, Time deadline);
void on_progress(State& state, Operation& pull, std::uint64_t bytes);
void on_relaying(State& state, const Session& session, const wire::Relaying& word);
/// A pull has its outcome. True if its status has to wait for other operations.
bool holds_back(State& state, Operation& pull, const Outcome& outcome);
/// Cuts off the readers that a pull which has landed is waiting for.
void stop_waiting(State& state, Operation& pull);
void on_child_ended(State& state, Operation& pull, const Operation& child);

}  // namespace towline::protocol::relays
