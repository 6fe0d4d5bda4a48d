#include "protocol/absences.h"

namespace towline::protocol::absences {
namespace {

// So long before the reader's deadline at most, which leaves time for the word to travel.
constexpr Duration kLongestLead = std::chrono::milliseconds(250);

template <class... Parts>
Error absent(const Parts&... parts) {
  return make_error(Code::kNotFound, parts...);
}

// A long key takes no more memory than a short one.
std::string abridged(const std::string& key) {
  constexpr std::size_t kKept = 64;
  return key.size() <= kKept ? key : cat(key.substr(0, kKept), std::hash<std::string>()(key));
}

Outcome recall(const State& state, const std::string& key) {
  if (const auto line = state.leases.keys.find(key); line != state.leases.keys.end()) {
    if (line->second.offer != nullptr)
      return absent(Reason::kReadersUsedUp, "other reads have claimed all readers of the offer");
    if (!line->second.staging.empty())
      return absent(Reason::kKeyNotOffered,
                    "the peer's put of the key is still waiting for room, or copying");
  }
  const LeaseTable::Ending* ending = state.leases.endings.find(abridged(key), state.now);
  if (ending == nullptr) return std::nullopt;
  const std::string ago = cat(
      ' ', format_duration(std::chrono::round<std::chrono::milliseconds>(state.now - ending->at)), " ago");
  if (ending->reason == Reason::kAlreadyRead) {
    return absent(ending->reason, "the key was already read", ending->reader.empty() ? "" : " by ",
                  ending->reader, ago, hint("for more readers, offer it with a larger `readers`"));
  }
  if (ending->reason == Reason::kTtlPassed)
    return absent(ending->reason, "the key's offer expired", ago, hint("offer it with a longer `ttl`"));
  if (ending->reason == Reason::kPushedInstead) {
    return absent(ending->reason, "the peer pushed the key", ago, " and did not offer it",
                  hint("call take() at the node that it was pushed to"));
  }
  return absent(ending->reason, "the peer's call for the key was cancelled or failed", ago);
}

}  // namespace

void remember(State& state, const Operation& op, const Outcome& outcome) {
  if (op.verb == Verb::kRelay) return;
  LeaseTable::Ending ending{Reason::kWithdrawn, state.now};
  if (op.verb == Verb::kPush) {
    if (!outcome) ending.reason = Reason::kPushedInstead;
  } else if (!outcome) {
    ending.reason = Reason::kAlreadyRead;
    if (op.offer.read_by.size() == 1) ending.reader = op.offer.read_by.begin()->first;
  } else if (outcome->reason() == Reason::kTtlPassed) {
    ending.reason = Reason::kTtlPassed;
  }
  state.leases.endings.put(abridged(op.tag.key), std::move(ending), state.now);
}

Error why_not(const State& state, const std::string& key) {
  return recall(state, key).value_or(absent(Reason::kKeyNotOffered, "the peer has no such key"));
}

void plan_word(State& state, Lease& waiting, Duration patience) {
  state.timers.set(waiting, state.now + patience - std::min(patience / 2, kLongestLead));
}

// A stream's reader has a deadline for each read, and may stay for many.
void on_timer(State& state, Lease& waiting) {
  if (waiting.want == wire::Want::kStream) state.timers.set(waiting, state.now + std::chrono::seconds(1));
  if (const Outcome why = recall(state, waiting.key))
    state.send(waiting.name.session, wire::Absence{waiting.name.request, why});
}

void on_word(State& state, const Session& session, const wire::Absence& word) {
  Operation* op = state.ops.find(word.request);
  if (op != nullptr && op->session == session.id) op->pull.why_absent = word.why;
}

Error explain(const State& state, const Operation& reader, const Outcome& told) {
  const DeliveryTable::Line* line = state.deliveries.line(reader.tag.key);
  const bool is_known =
      told && told->reason() != Reason::kKeyNotOffered && told->reason() != Reason::kPushedInstead;
  if (!is_known && line != nullptr && !line->deliveries.empty())
    return absent(Reason::kPushedInstead, "the key was pushed to this node", hint("receive it with take()"));
  return told.value_or(absent(Reason::kKeyNotOffered, "the peer was reached, but did not offer the key",
                              state.verifies ? ", or is still computing its checksum" : ""));
}

}  // namespace towline::protocol::absences
