// What the protocol asks of whoever runs it. Actions are carried out in order.
#pragma once

#include <compare>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <variant>

#include "base/clock.h"
#include "base/error.h"
#include "wire/messages.h"

namespace towline::protocol {

/// Both are unique for the life of a node. A get's id is also its request id.
using OpId = std::uint64_t;
using SessionId = std::uint64_t;

/// How long a stopped copy may take to leave its buffer before the operation ends in kUnfenced.
constexpr Duration kFenceTimeout = std::chrono::seconds(5);

/// One read of this node's offers.
struct Claim {
  SessionId session = 0;
  wire::RequestId request = 0;
  auto operator<=>(const Claim&) const = default;
};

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
};

/// The pool slot that `op` waited for. Give it back with `Engine::free_slot`.
struct Reserved {
  OpId op;
  Range slot;
};

/// Open `item`'s memory to the reader, and send it the grant.
struct Lend {
  Claim claim;
  OpId item;
  wire::Abilities abilities;
};

/// Undo a `Lend`. Answer with `Engine::recalled` once the reader can no longer succeed and no thread reads.
struct Recall {
  Claim claim;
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

/// Report the final status of `op`, exactly once.
struct Finish {
  OpId op;
  Outcome outcome;
};

/// Let go of `op`'s memory. Follows `Finish` at once, unless that was kUnfenced.
struct Forget {
  OpId op;
};

using Action = std::variant<Dial, Send, HangUp, Reserved, Lend, Recall, StartPull, StopPull, Finish, Forget>;
using Actions = std::deque<Action>;

/// The names by which an operation can be cancelled.
struct Tag {
  std::string key{};
  std::string group{};
};

/// Matches the operations that agree with all that is given.
struct Filter {
  std::optional<std::string> key{};
  std::optional<std::string> group{};

  bool matches(const Tag& tag) const { return (!key || *key == tag.key) && (!group || *group == tag.group); }
};

}  // namespace towline::protocol
