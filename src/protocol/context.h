// What the parts of the engine share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/timers.h"
#include "protocol/actions.h"

namespace towline::protocol {

/// How long a stopped copy may take to leave its buffer before the operation ends in kUnfenced.
constexpr Duration kFenceTimeout = std::chrono::seconds(5);

/// Longer timeouts of a push are cut to this, so that a tombstone can outlive every push.
constexpr Duration kLongestPush = std::chrono::hours(1);

/// Caps each kind of request that one session has under way, and the writes of all.
constexpr std::size_t kMaxRequestsPerSession = std::size_t{1} << 18U;

/// Caps what a node's own callers have under way, so that a program that never waits fails before its memory
/// does.
constexpr std::size_t kMaxOperations = std::size_t{1} << 20U;

struct Context {
  Time now{};
  /// Those before `performed` have been handed out.
  std::vector<Action> actions{};
  std::size_t performed = 0;
  OpId last_id = 0;
  /// Those of the operations that wait for room.
  Timers<OpId> room_deadlines{};

  OpId new_id() { return ++last_id; }
  template <class Kind>
  void emit(Kind action) {
    actions.emplace_back(std::move(action));
  }
  void send(SessionId session, wire::Message message) { emit(Send{session, std::move(message)}); }
  /// Ends an operation whose memory nothing is using.
  void finish(OpId op, Outcome outcome) {
    emit(Finish{op, std::move(outcome)});
    emit(Forget{op});
  }
};

inline bool is_corrupt(const Outcome& outcome) { return outcome && outcome->code() == Code::kCorrupt; }

/// The keys of a table, for a loop that changes the table.
template <class Table>
std::vector<typename Table::key_type> keys_of(const Table& table) {
  std::vector<typename Table::key_type> keys;
  keys.reserve(table.size());
  for (const auto& entry : table) keys.push_back(entry.first);
  return keys;
}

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
