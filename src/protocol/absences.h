// Why a key is not offered. A source remembers what became of its latest keys, and tells a reader who is
// about to give up. Only the error depends on it: the reader waits as long as it has asked to.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::absences {

/// `op` has stopped being its key's offer or stream with that outcome, or has failed before that, or is a
/// push that starts or fails.
void remember(State& state, const Operation& op, const Outcome& outcome);

/// The source's answer to a request that does not wait.
Error why_not(const State& state, const std::string& key);
/// Has a request that waits told the same, shortly before its `patience` ends.
void plan_word(State& state, Lease& waiting, Duration patience);
void on_timer(State& state, Lease& waiting);

void on_word(State& state, const Session& session, const wire::Absence& word);
/// The reader's best explanation, from what the source has said, if anything, and its own deliveries.
Error explain(const State& state, const Operation& reader, const Outcome& told);

}  // namespace towline::protocol::absences
