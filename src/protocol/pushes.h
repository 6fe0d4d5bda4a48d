// The sender's side of a push: it gets room on all ranks, then lets them pull its offer.
//
// It asks all ranks at once. If any must wait, it lets go of all and asks them one by one in the order of
// their incarnations. That order is the same for every sender, so no two can each hold what the other awaits.
#pragma once

#include "protocol/state.h"

namespace towline::protocol::pushes {

std::unique_ptr<Operation::Details> details(std::vector<std::string> addresses);

/// A push that does not wait has `max_lease` to finish. It ends through its offer, once no rank is reading.
void start(State& state, Operation& op);
/// For any news of its ranks.
void advance(State& state, Operation& op);
void on_unreachable(State& state, Operation& op, const std::string& address, const Error& why,
                    bool is_lasting);
void on_progress(State& state, const Session& session, const wire::Progress& progress);
void on_deadline(State& state, Operation& op);
/// Releases every rank. `culprit` is the address to blame, if any.
void fail(State& state, Operation& op, const Error& why, const std::string& culprit = {});

}  // namespace towline::protocol::pushes
