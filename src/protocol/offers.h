// The source's side of a read: offers, and the leases of their readers.
//
// An offer has at most as many leases as it has readers left, so further readers wait, and step in if a read
// fails. Its operation ends only when no thread reads for any of its leases.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::offers {

/// For a put that is about to be copied into the pool. It cannot replace a later one that is offered first.
void expect(State& state, Operation& op);
/// Undoes that, if it is still needed.
void forget(State& state, Operation& op);
/// Offers the operation's item under its key, in the place of any earlier offer. A stream replaces nothing,
/// and nothing replaces it.
void put(State& state, Operation& op);
/// Frees its key, and comes before its stage changes.
void unlist(State& state, const Operation& op, const Outcome& outcome);
/// Lets peers read the item of a push or a write by the operation's id.
void open(State& state, Operation& op, Role role);
/// Ends the offer with `outcome`, and revokes its leases.
void withdraw(State& state, Operation& op, const Outcome& outcome);
/// Starts no further read. The put ends with `why` unless the reads under way use up its readers.
void retire(State& state, Operation& op, const Error& why);
void on_ttl(State& state, Operation& op);
Error replaced();
/// The first `bytes` of its item have been written.
void grow(State& state, Operation& op, std::uint64_t bytes);
/// More of the item has been written, or its streams have finished.
void on_ready(State& state, Operation& op);

void on_get(State& state, Session& session, wire::Get& get);
/// Throws kRefused if the request's id is in use. Null if the request has been denied.
Lease* add_lease(State& state, Session& session, wire::RequestId request, wire::Abilities abilities);
/// Gives a new lease an item that needs no offer. The lease takes over one hold on it.
void lend(State& state, Lease& lease, Item& item);
/// Gives it the item of an offer, or a place among the readers of a stream.
void lend_from(State& state, Lease& lease, Operation& offer);
std::vector<Id> leases_of(const Operation& op);
/// All of the lease's grant but the way to its payload.
wire::Grant grant_of(const Lease& lease);

void on_release(State& state, Session& session, const wire::Release& release);
/// Ends a lease from this side, and tells the reader why. It uses up no reader.
void deny(State& state, Lease& lease, const Error& why);
void end_lease(State& state, Lease& lease, bool is_consumed, const Outcome& why = std::nullopt);
/// No thread reads for a lease that has been revoked.
void on_quiet(State& state, Lease& lease);

}  // namespace towline::protocol::offers
