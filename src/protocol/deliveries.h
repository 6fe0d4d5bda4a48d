// The receiver's side of a push: each key's delivery, from its announcement until it is taken.
//
// A delivery has one sender for each time that it was announced, and shares its item with all deliveries of
// the same content. Any committed sender of any of them can fill the item, so the next steps in if one fails.
// Without content, only a checksum tells that two senders have the same bytes, so each that was not copied
// from is compared before it hears of success.
#pragma once

#include "protocol/delivery_state.h"
#include "protocol/state.h"

namespace towline::protocol::deliveries {

// From senders. Those for an announcement that has ended change nothing.
/// Throws kRefused if the request's id is in use.
void on_announce(State& state, Session& session, wire::Announce& announce);
void on_commit(State& state, Session& session, wire::Commit& commit);
void on_settle(State& state, Session& session, const wire::Settle& settle);
/// What a sender had delivered before it was lost stays.
void on_sender_lost(State& state, Sender& sender, const Error& why);
void on_timer(State& state, Sender& sender);

/// Moves a delivery that was marked as far as it can go.
void advance(State& state, Delivery& delivery);
/// For an operation that has read from a sender.
void on_pull_ended(State& state, const Operation& op);
/// Starts a delivery anew whose take has ended. Its senders still have the bytes.
void displace(State& state, Delivery& delivery, const Error& why);
/// Makes a delivery that was taken ready again, ahead of any later one of its key.
void give_back(State& state, const Operation& take, Item& item);
void on_timer(State& state, Delivery& delivery);
/// Does nothing unless the delivery's state allows `trigger`. Its senders and takes are told any `why`.
void end(State& state, Delivery& delivery, Trigger trigger, const Outcome& why);

inline Event event_of(Event::Kind kind, const Delivery& delivery, const Outcome& error = std::nullopt) {
  return {kind, "", delivery.tag.key, delivery.tag.group, delivery.content, error};
}

inline Error cancelled_earlier() {
  return make_error(Code::kCancelled, Reason::kByPeer, "the delivery has been cancelled");
}

}  // namespace towline::protocol::deliveries
