#include "protocol/remote_cancels.h"

#include <algorithm>

namespace towline::protocol {

void RemoteCancels::start(OpId op, const std::vector<std::string>& addresses, Filter filter,
                          Duration timeout) {
  cancels_.emplace(op, Cancel{std::move(filter), Fanout(op, addresses, peers_)});
  timers_.set(op, context_.now + timeout);
  on_connected(op);
}

void RemoteCancels::finish(OpId op, const Outcome& outcome) {
  Cancel& cancel = cancels_.at(op);
  context_.emit(Results{op, {}, cancel.cancelled});
  context_.finish(op, outcome);
  cancel.fanout.release();
  timers_.clear(op);
  cancels_.erase(op);
}

void RemoteCancels::on_connected(OpId op) {
  Cancel& cancel = cancels_.at(op);
  for (const Fanout::Rank& rank : cancel.fanout.advance()) {
    cancel.asked.emplace(rank.session, rank.address);
    context_.send(rank.session,
                  wire::Cancel{op, cancel.filter.key.value_or(""), cancel.filter.group.value_or("")});
  }
  finish_if_answered(op);
}

void RemoteCancels::on_lost(OpId op, const std::string& address, const Error& why) {
  Cancel& cancel = cancels_.at(op);
  const bool unanswered =
      std::erase_if(cancel.asked, [&](const auto& asked) { return asked.second == address; }) > 0 ||
      std::ranges::count(cancel.fanout.missing(), address) > 0;
  if (unanswered && !cancel.first_failure) {
    cancel.first_failure = make_error(why.code(), "at ", address, ": ", why.what());
  }
  cancel.fanout.drop(address);
  finish_if_answered(op);
}

void RemoteCancels::on_ack(SessionId session, const wire::Ack& ack) {
  const auto found = cancels_.find(ack.request);
  if (found == cancels_.end() || found->second.asked.erase(session) == 0) return;
  found->second.cancelled += ack.count;
  finish_if_answered(ack.request);
}

void RemoteCancels::tick() {
  while (const auto op = timers_.pop(context_.now)) {
    const Cancel& cancel = cancels_.at(*op);
    const std::string late =
        cancel.asked.empty() ? cancel.fanout.missing().front() : cancel.asked.begin()->second;
    finish(*op, make_error(Code::kTimeout, "at ", late, ": timed out: ", peers_.at(late).problem));
  }
}

void RemoteCancels::finish_if_answered(OpId op) {
  const Cancel& cancel = cancels_.at(op);
  if (cancel.asked.empty() && cancel.fanout.missing().empty()) finish(op, cancel.first_failure);
}

}  // namespace towline::protocol
