// How the runtime carries out each action of the protocol.
#include "memory/copy.h"
#include "node/runtime.h"

namespace towline {

void Runtime::perform(protocol::Dial& action) {
  if (network_) network_->dial(action.address);
}

void Runtime::perform(protocol::Send& action) {
  if (network_) network_->send(action.session, std::move(action.message));
}

void Runtime::perform(protocol::HangUp& action) { network_->hang_up(action.session); }

void Runtime::perform(protocol::Reserved& action) {
  Entry& entry = entries_.at(action.op);
  entry.slot = own(action.slot);
  if (entry.verb == Verb::kGet) return;
  Item slot;
  slot.tensors.push_back({.data = entry.slot.get(), .owner = std::move(entry.slot)});
  aftermath_.completions.push_back({entry.operation, std::nullopt, std::move(slot)});
  entries_.erase(action.op);
}

void Runtime::perform(protocol::Lend& action) {
  const protocol::Claim claim = action.claim;
  const auto on_recalled = [weak = weak_from_this(), claim] {
    enter(weak, [claim](Runtime& self) { self.engine_.recalled(claim); });
  };
  const Outcome problem = attempt([&] {
    const Source& source = entries_.at(action.item).memory;
    network_->send(claim.session,
                   network_->lender().lend(action, source, network_->has_room(claim.session), on_recalled));
  });
  if (problem) engine_.closed(claim.session, *problem);
}

void Runtime::perform(protocol::Recall& action) {
  if (network_->lender().recall(action.claim)) engine_.recalled(action.claim);
}

void Runtime::perform(protocol::StartPull& action) {
  Entry& entry = entries_.at(action.op);
  bool under_way = false;
  const Outcome problem = attempt([&] { under_way = start_copy(action, entry); });
  // A start that failed halfway may have left work behind, so it is fenced like any other failure.
  if (problem) {
    engine_.cancel(action.op, *problem);
  } else if (!under_way) {
    engine_.pull_ended(action.op, std::nullopt);
  }
}

void Runtime::perform(protocol::StopPull& action) {
  const Entry& entry = entries_.at(action.op);
  if (!entry.transfer || entry.transfer->stop())
    engine_.pull_ended(action.op, Error(Code::kCancelled, "stopped"));
}

void Runtime::perform(protocol::Finish& action) {
  Entry& entry = entries_.at(action.op);
  Completion completion{entry.operation, std::nullopt, {}};
  if (action.outcome) {
    completion.outcome = blame(entry, *action.outcome);
  } else if (entry.verb == Verb::kGet) {
    completion.item = {std::move(entry.tensors), std::move(entry.metadata)};
    counters_.bytes_received[entry.transport] += entry.bytes;
    counters_.bytes_by_route[std::string(entry.route)] += entry.bytes;
  }
  aftermath_.completions.push_back(std::move(completion));
}

void Runtime::perform(protocol::Forget& action) {
  Entry entry = std::move(entries_.extract(action.op).mapped());
  if (entry.memory.layout) registrations_.release(*entry.memory.layout);
  aftermath_.forgotten.push_back(std::move(entry));
}

Layout Runtime::destination_of(Entry& entry, const Manifest& manifest) {
  if (entry.into_pool) {
    entry.tensors = manifest.place(entry.slot ? static_cast<char*>(entry.slot.get()) : nowhere(), entry.slot);
    return Layout::of(entry.tensors);
  }
  std::vector<Tensor> ordered;
  for (const std::size_t index : manifest.match(entry.memory.manifest))
    ordered.push_back(entry.tensors[index]);
  return Layout::of(ordered);
}

// False if the payload is already in place.
bool Runtime::start_copy(protocol::StartPull& action, Entry& entry) {
  wire::Grant& grant = action.grant;
  Link& link = network_->link(action.session);
  Layout destination = destination_of(entry, grant.manifest);
  entry.metadata = std::move(grant.manifest.metadata);
  entry.transport = link.transport();
  entry.bytes = destination.size();

  if (grant.route == wire::Route::kInline || entry.bytes == 0) {
    if (grant.payload.size() != entry.bytes || entry.bytes > wire::kMaxInlineBytes) {
      fail(Code::kRefused, "the peer sent a payload of the wrong size");
    }
    entry.route = link.route_name(wire::Route::kInline);
    scatter(grant.payload.data(), destination, {0, entry.bytes});
    return false;
  }

  start_transfer(action.session, grant, std::move(destination));
  return true;
}

void Runtime::start_transfer(protocol::SessionId session, const wire::Grant& grant, Layout destination) {
  const protocol::OpId op = grant.request;
  Entry& entry = entries_.at(op);
  Link& link = network_->link(session);
  entry.route = link.route_name(grant.route);
  entry.transfer = std::make_shared<Transfer>(
      std::move(destination), [weak = weak_from_this(), session, op](const Outcome& outcome) {
        enter(weak, [&](Runtime& self) { self.on_transfer_ended(session, op, outcome); });
      });
  if (const auto job = link.start(grant, entry.transfer))
    copiers_->submit(job, entry.operation->lend_waiter(job));
}

void Runtime::on_transfer_ended(protocol::SessionId session, protocol::OpId op, const Outcome& outcome) {
  if (!outcome || !engine_.is_copying(op) ||
      !network_->link(session).fall_back(entries_.at(op).route, *outcome)) {
    return engine_.pull_ended(op, outcome);
  }
  const Outcome problem = attempt([&] {
    start_transfer(session, {.request = op, .route = wire::Route::kLane},
                   entries_.at(op).transfer->destination());
  });
  if (problem) engine_.cancel(op, *problem);
}

}  // namespace towline
