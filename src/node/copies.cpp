#include "node/copies.h"

#include "base/safeguard.h"
#include "memory/copy.h"
#include "memory/cuda/backing.h"
#include "protocol/offers.h"
#include "protocol/pulls.h"
#include "protocol/relays.h"
#include "transport/route_table.h"

namespace towline {

template <class Event>
auto Copies::in_a_turn(Event event) const {
  return [weak = executor_.weak_from_this(), event](const auto&... arguments) {
    Executor::enter(weak, [&](Executor& executor) {
      if (executor.backend_ != nullptr)
        event(Copies(executor, executor.engine_->state(), *executor.backend_), arguments...);
    });
  };
}

template <class Then>
std::shared_ptr<const CopyJob> Copies::sum_job(const Layout& layout, const Then& then) const {
  const auto sum = std::make_shared<Checksum>();
  const auto on_end = in_a_turn(
      [then, sum](const Copies& self, const Outcome& outcome) { then(self, outcome, sum->value()); });
  const auto transfer = std::make_shared<Transfer>(layout, on_end);
  return std::make_shared<CopyJob>(CopyJob{
      transfer,
      [sum, &gate = transfer->gate()](const Layout& memory, Range chunk) { sum->add(memory, chunk, gate); }});
}

void Copies::open(protocol::Lease& lease) const {
  if (lease.stage != protocol::Lease::Stage::kOpen) return;
  const bool may_be_remapped =
      lease.layout.device() != kHost && lease.item->kind != protocol::Item::Kind::kPooled;
  may_be_remapped ? inspect(lease) : sum_or_grant(lease, {});
}

// It touches no byte, so the lease may end meanwhile. The item's layout may remember the buffers that it was
// offered in, and the part that is read has to learn them.
void Copies::inspect(const protocol::Lease& lease) const {
  const auto then = in_a_turn([id = lease.id](const Copies& self, const Outcome& outcome,
                                              const ExportMap& shareable, const Layout& fitted) {
    protocol::Lease* found = self.state_.leases.all.find(id);
    if (found == nullptr || found->stage != protocol::Lease::Stage::kOpen) return;
    found->layout = fitted;
    if (const Outcome problem = outcome ? outcome : attempt([&] { self.sum_or_grant(*found, shareable); }))
      self.fail_lease(id, *problem);
  });
  const bool shares = lease.abilities.map && !executor_.options_.isolate;
  backend_.offload(lease.name.session, [then, shares, whole = lease.item->layout, part = lease.layout] {
    ExportMap shareable;
    Layout fitted = part;
    const Outcome problem = attempt([&] {
      cuda::check_backing(part);
      if (whole.backing() != part.backing()) cuda::check_backing(whole);
      if (shares) shareable = cuda::share_backing(part);
      fitted = cuda::fitted_to(part, shareable);
    });
    then(problem, shareable, fitted);
  });
}

void Copies::sum_or_grant(protocol::Lease& lease, const ExportMap& shareable) const {
  if (!lease.needs_sum) return grant(lease, shareable);
  const auto job = sum_job(lease.layout, [id = lease.id, shareable](
                                             const Copies& self, const Outcome& outcome, std::uint64_t sum) {
    protocol::Lease* summed = self.state_.leases.all.find(id);
    if (summed == nullptr) return;
    summed->summing.reset();
    summed->checksum = sum;
    if (summed->stage == protocol::Lease::Stage::kRevoked)
      return protocol::offers::on_quiet(self.state_, *summed);
    if (const Outcome problem = outcome ? outcome : attempt([&] { self.grant(*summed, shareable); }))
      self.fail_lease(id, *problem);
  });
  lease.summing = job->transfer;
  backend_.submit(job);
}

void Copies::grant(protocol::Lease& lease, ExportMap shareable) const {
  if (state_.open_session(lease.name.session) == nullptr) return;
  const auto on_quiet = [id = lease.id](const Copies& self) {
    if (protocol::Lease* quiet = self.state_.leases.all.find(id))
      protocol::offers::on_quiet(self.state_, *quiet);
  };
  const auto on_failure = [id = lease.id](const Copies& self, const Error& why) { self.fail_lease(id, why); };
  lease.memory = std::make_shared<LeasedMemory>(lease.layout, in_a_turn(on_quiet), in_a_turn(on_failure));
  wire::Grant grant = protocol::offers::grant_of(lease);
  lease.memory->ready = lease.layout.size() - grant.unwritten;
  lease.memory->shareable = std::move(shareable);
  backend_.open_lease(lease.name, lease.memory, lease.abilities, grant);
  if (lease.offer != nullptr && lease.offer->trace)
    lease.offer->trace->route =
        name(route_for(backend_.transport(lease.name.session), grant.route, lease.layout));
  state_.try_send(lease.name.session, std::move(grant));
}

// Host memory may come back, but the pages that a GPU's memory was offered in never do.
void Copies::fail_lease(Id lease, const Error& why) const {
  protocol::Lease* found = state_.leases.all.find(lease);
  if (found == nullptr) return;
  if (why.reason() != Reason::kMemoryGone)
    return protocol::offers::deny(state_, *found, make_error(why.code(), "at the peer, ", why));
  protocol::Operation* offer = found->offer;
  // That error names its process, which may be the writer's own.
  if (offer == nullptr || offer->verb != protocol::Verb::kPut || found->layout.device() == kHost)
    return protocol::offers::deny(state_, *found, why);
  protocol::offers::deny(state_, *found,
                         make_error(Code::kExpired, Reason::kMemoryGone,
                                    "the source's GPU memory is gone: it was freed or put to sleep"));
  protocol::offers::withdraw(state_, *offer, why);
}

void Copies::grow(const protocol::Lease& lease) const {
  if (!lease.memory || lease.stage != protocol::Lease::Stage::kOpen) return;
  const std::uint64_t unwritten = lease.unwritten();
  const std::uint64_t ready = lease.layout.size() - unwritten;
  if (lease.memory->ready.exchange(ready) != ready)
    state_.send(lease.name.session, wire::Ready{lease.name.request, unwritten});
}

void Copies::close(protocol::Lease& lease) const {
  if (lease.memory) attempt([&] { backend_.close_lease(lease.name); });
  const bool is_quiet = lease.summing ? lease.summing->stop() || TOWLINE_WITHOUT(waiting_for_sum)
                                      : !lease.memory || lease.memory->gate.close();
  if (is_quiet) protocol::offers::on_quiet(state_, lease);
}

void Copies::start(protocol::Operation& op) const {
  if (op.is_ending()) return;
  const wire::Grant* grant = op.pull.grant.get();
  if (grant != nullptr && grant->route != wire::Route::kInline) {
    if (state_.open_session(op.session) == nullptr) return;
    make_transfer(op);
    if (grant->has_faulted) {
      guard_copies();
      op.transfer->note_fault();
    }
    return backend_.fetch(op.session, *grant, op.transfer);
  }
  const auto sum = op.is_staging() && op.pull.wants_sum ? std::make_shared<Checksum>() : nullptr;
  make_transfer(op, sum);
  CopyJob job{op.transfer, nullptr};
  if (grant != nullptr) {
    job.copy = [payload = op.pull.payload, &gate = op.transfer->gate()](const Layout& to, Range chunk) {
      scatter(payload.data() + chunk.offset, to, chunk, gate);
    };
  } else {
    job.source_device = op.source->layout.device();
    job.copy = [source = op.source->layout, sum, &gate = op.transfer->gate()](const Layout& to, Range chunk) {
      copy(source, to, chunk, gate);
      if (sum) sum->add(source, chunk, gate);
    };
  }
  backend_.submit(std::make_shared<CopyJob>(std::move(job)));
}

void Copies::make_transfer(protocol::Operation& op, std::shared_ptr<Checksum> sum) const {
  std::shared_ptr<Permit> permit;
  if (op.verb == protocol::Verb::kLand) {
    protocol::Session& session = *state_.peers.session(op.session);
    if (!session.permit) (session.permit = std::make_shared<Permit>())->extend(session.permitted_until);
    permit = session.permit;
  }
  const auto on_end = [id = op.id, sum = std::move(sum)](const Copies& self, const Outcome& outcome) {
    protocol::Operation* copied = self.state_.ops.find(id);
    if (copied == nullptr || !copied->pull.is_moving) return;
    if (sum) copied->pull.checksum = sum->value();
    self.on_transfer_ended(*copied, outcome);
  };
  const auto waiter = [weak = std::weak_ptr(op.completion)](const std::shared_ptr<const CopyJob>& job) {
    const auto completion = weak.lock();
    return completion && completion->lend_waiter(job);
  };
  op.transfer = std::make_shared<Transfer>(op.pull.destination, in_a_turn(on_end), std::move(permit),
                                           op.timer.when(), waiter);
  if (op.pull.relay != 0) {
    op.transfer->observe(in_a_turn([id = op.id](const Copies& self, std::uint64_t bytes) {
      if (protocol::Operation* pull = self.state_.ops.find(id))
        protocol::relays::on_progress(self.state_, *pull, bytes);
    }));
  }
  const std::uint64_t size = op.pull.destination.size();
  if (op.pull.grant) op.transfer->set_ready(size - std::min(op.pull.grant->unwritten, size));
}

void Copies::on_transfer_ended(protocol::Operation& op, const Outcome& outcome) const {
  const bool is_from_a_peer = !op.is_ending() && op.pull.grant && state_.open_session(op.session) != nullptr;
  if (is_from_a_peer && !outcome)
    attempt([&] { backend_.on_fetched(op.session, *op.pull.grant, *op.transfer); });
  if (!is_from_a_peer || !outcome || !backend_.fall_back(op.session, op.transfer->route(), *outcome))
    return protocol::pulls::on_copied(state_, op, outcome);
  *op.pull.grant = {.request = op.id,
                    .unwritten = op.pull.grant->unwritten,
                    .has_faulted = outcome->reason() == Reason::kMemoryGone};
  state_.emit(protocol::Action::Kind::kStartCopy, op.id);
}

void Copies::resume(const protocol::Operation& op) const {
  if (op.is_ending() || !op.transfer || state_.open_session(op.session) == nullptr) return;
  const std::uint64_t size = op.pull.destination.size();
  op.transfer->set_ready(size - std::min(op.pull.grant->unwritten, size));
  backend_.fetch(op.session, *op.pull.grant, op.transfer);
}

void Copies::sum(protocol::Operation& op) const {
  if (op.is_ending()) return;
  const auto job = sum_job(op.pull.destination,
                           [id = op.id](const Copies& self, const Outcome& outcome, std::uint64_t sum) {
                             protocol::Operation* summed = self.state_.ops.find(id);
                             if (summed != nullptr && summed->pull.is_moving)
                               protocol::pulls::on_summed(self.state_, *summed, outcome, sum);
                           });
  op.summing = job->transfer;
  backend_.submit(job);
}

void Copies::stop(protocol::Operation& op) const {
  const std::shared_ptr<Transfer>& running = op.summing ? op.summing : op.transfer;
  if (op.pull.is_moving && (!running || running->stop())) protocol::pulls::on_copied(state_, op, op.outcome);
}

}  // namespace towline
