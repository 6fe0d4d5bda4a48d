// What the protocol asks of whoever runs it. Actions are carried out in order.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "memory/slot.h"
#include "protocol/ids.h"
#include "towline/op.h"
#include "wire/messages.h"

namespace towline::protocol {

/// Open a session. Answer with `Engine::opened` or `Engine::dial_failed`.
struct Dial {
  std::string address;
};

struct Send {
  SessionId session;
  wire::Message message;
};

/// Close the session's connections, after sending what can be sent.
struct HangUp {
  SessionId session;
  /// For the log. It is trouble if this node has given up on the peer.
  Error why;
  bool is_trouble;
};

/// The pool slot that `op` waited for. Give it back with `Engine::free_slot`.
struct Reserved {
  OpId op;
  Slot slot;
};

/// Open `item`'s memory to the reader, and send it the grant. If the selection does not fit the
/// item, answer with `Engine::decline`.
struct Lend {
  RemoteRequestId claim;
  OpId item;
  wire::Abilities abilities;
  Selection select{};
  bool is_for_anybody = false;
};

/// Undo a `Lend`. Answer with `Engine::recalled` once the reader can no longer succeed and no thread reads.
struct Recall {
  RemoteRequestId claim;
  /// For the statistics: the reader has all of it.
  bool was_consumed = false;
  std::uint64_t bytes = 0;
};

/// Copy the item into the destination. Answer with `Engine::pull_ended` once no thread writes to it.
struct StartPull {
  OpId op;
  SessionId session;
  wire::Grant grant;
};

/// Stop copying, which brings `Engine::pull_ended` forward.
struct StopPull {
  OpId op;
};

/// Makes `op` an operation of the node's own, whose memory is the parcel in `slot`. A `StartPull`, a
/// `Lend` or a `Sum` follows.
struct Fill {
  OpId op;
  Slot slot;
  std::shared_ptr<const Manifest> manifest;
  /// That which a full parcel came with, or zero.
  std::uint64_t checksum = 0;
  /// If not zero, the returned item whose memory is meant, in the place of a parcel.
  OpId returned = 0;
};

/// Compute the checksum of what `op` has copied, or of the memory that a `Fill` gave it. Answer with
/// `Engine::summed`, or after a `StopPull` as for that.
struct Sum {
  OpId op;
};

/// Give a take or a lookup the parcel in `slot`, or copy it to the take's `out`. Answer as for `StartPull`,
/// and with `Engine::let_go` once the parcel is no longer used.
struct Hand {
  OpId op;
  OpId parcel;
  Slot slot;
  std::shared_ptr<const Manifest> manifest;
  std::string metadata;
  /// Others may be given the same bytes.
  bool is_shared;
  /// As in `Fill`.
  std::uint64_t checksum = 0;
};

/// The same for an item that was given back.
struct HandAgain {
  OpId op;
  OpId returned;
};

/// The names of the delivery that a take is about to get, if it has any but its key.
struct Label {
  OpId op;
  std::string group;
  std::string content;
};

/// A line for the log.
struct Warn {
  std::string line;
};

/// Makes `op` an operation of the node's own on exposed memory. A `Lend` follows, or for a peer's write a
/// `StartPull`, which must land no byte outside the session's permit.
struct Open {
  OpId op;
  std::shared_ptr<const Layout> layout;
  bool is_write;
};

/// The session's permit now ends at `until`, unless it already ends later.
struct Extend {
  SessionId session;
  Time until;
};

/// Send the write, with its payload inside if that is small.
struct SendWrite {
  SessionId session;
  wire::Write write;
};

/// What an operation has to report with its `Finish`.
struct Results {
  OpId op;
  std::vector<RankResult> ranks{};
  /// The number that were cancelled at other nodes, or the address that a probe has found.
  std::uint64_t number = 0;
};

/// An event for a watch. An empty address means this node.
struct Notify {
  OpId watch;
  Event event;
};

/// Report the final status of `op`, exactly once.
struct Finish {
  OpId op;
  Outcome outcome;
};

/// Let go of `op`'s memory. Follows `Finish` at once, unless that was kUnfenced or `op` is a watch.
struct Forget {
  OpId op;
};

using Action = std::variant<Dial, Send, HangUp, Reserved, Lend, Recall, StartPull, StopPull, Fill, Sum, Hand,
                            HandAgain, Label, Warn, Open, Extend, SendWrite, Results, Notify, Finish, Forget>;

}  // namespace towline::protocol
