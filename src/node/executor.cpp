#include "node/executor.h"

#include "memory/cuda/ordering.h"
#include "node/copies.h"
#include "node/spans.h"
#include "protocol/offers.h"
#include "protocol/regions.h"
#include "protocol/returns.h"
#include "protocol/streams.h"

namespace towline {
namespace {

using protocol::Verb;
using ActionKind = protocol::Action::Kind;

// Says which call the error ends.
Error blame(const protocol::Operation& op, const Error& error) {
  constexpr auto kVerbs = std::to_array<std::string_view>(
      {"get", "put", "push", "take", "read from", "write to", "describe", "stream", "write", "stream", "read",
       "empty", "keep", "lookup", "probe of", "note to", "cancel", "watch", "unregister"});
  const char* from = op.tag.key.empty() ? " " : " from ";
  return make_error(error.code(), AtPeer{op.address}, kVerbs.at(static_cast<std::size_t>(op.verb)),
                    op.tag.key.empty() ? "" : ' ' + quote(op.tag.key),
                    op.address.empty() ? "" : from + op.address, ": ", error);
}

// An offer for anybody and a stream's reader have no other way to end.
bool is_usual_end(const protocol::Operation& op) {
  if (op.verb == Verb::kNext) return op.outcome && op.outcome->reason() == Reason::kStreamEnded;
  return (op.offer.is_for_anybody || op.verb == Verb::kFollow) && op.outcome &&
         op.outcome->code() == Code::kCancelled;
}

Error unfenced(const protocol::Operation& op) {
  const auto stuck = [](const auto&... parts) {
    return make_error(Code::kUnfenced, Reason::kCopyUnfinished, parts...);
  };
  if (op.role == protocol::Role::kWithdrawal)
    return stuck("a thread is stuck in the region", hint("do not free or reuse it"));
  if (op.is_staging()) return stuck("the GPU is stuck copying into the pool; the source stays referenced");
  if (op.role != protocol::Role::kPull && op.verb != Verb::kFollow)
    return stuck("a thread is stuck reading the source, which stays referenced");
  return stuck("a thread is stuck writing to the destination, which stays referenced",
               hint("do not reuse it"), " (", op.outcome ? op.outcome->what() : "", ")");
}

}  // namespace

Executor::Executor(const Options& options, const std::shared_ptr<Pool>& pool)
    : options_(options), pool_(pool), engine_(std::make_unique<protocol::Engine>(options, pool)) {
  keep_heap_reserve();
}

// What outlasts a close is unfenced: a thread may yet touch its memory, so that is never released.
Executor::~Executor() {
  if (engine_->state().ops.size() + engine_->state().leases.all.size() > 0) std::ignore = engine_.release();
}

void Executor::set_backend(Backend* backend) { engine_->state().outbox = backend_ = backend; }

Op Executor::start(Call call, bool has_waiter) {
  if (const auto pool = call.memory && !call.memory->tensors.empty() ? pool_.lock() : nullptr) {
    protocol::Item& memory = *call.memory;
    memory.layout = pool->locate(std::move(memory.layout));
    if (!call.stages && !call.op->pull.is_into_out) memory.lent = pool->part_of(memory.layout);
  }
  // Elsewhere the protocol's deadline covers this wait.
  const bool needs_limit = call.stages || call.op->verb == Verb::kTake || call.op->verb == Verb::kNext ||
                           (call.op->verb == Verb::kGet && !call.op->waits());
  const StreamWait wait = stream_wait_of(call, needs_limit);
  if (SpanSink sink = options_.trace && has_a_span(call.op->verb) ? options_.trace() : nullptr)
    call.op->trace = std::make_unique<protocol::Trace>(std::move(sink));
  const auto completion = std::make_shared<Completion>(weak_from_this(), has_waiter);
  Op handle = Completion::handle(completion);

  const LockedScope turn(*this);
  protocol::Operation* op = nullptr;
  if (const Outcome problem = attempt([&] { op = &engine_->add(call.op, call.memory, call.stages); })) {
    metrics_.count_error(problem->code());
    throw call.op ? blame(*call.op, *problem) : *problem;
  }
  completion->set_id(op->id);
  op->completion = completion;
  op->awaits_streams = wait != nullptr;
  const Outcome problem = attempt([&] {
    op->enter(protocol::Activity::kWaitForPeer, op->began);
    engine_->start(*op);
    if (op->awaits_streams) wait_for_streams(*op, wait);
  });
  if (problem) engine_->cancel(op->id, *problem);
  return handle;
}

// After a failure the operation goes on waiting, so that nothing touches its memory before it ends.
void Executor::wait_for_streams(protocol::Operation& op, const StreamWait& wait) {
  op.stream_wait = wait([weak = weak_from_this(), id = op.id](const Outcome& outcome) {
    enter(weak, [&](Executor& self) {
      protocol::Operation* waiting = self.engine_->state().ops.find(id);
      if (waiting == nullptr) return;
      outcome ? self.engine_->cancel(id, *outcome) : self.engine_->on_streams_finished(*waiting);
    });
  });
}

Op Executor::withdraw(std::uint64_t address, std::uint64_t length) {
  const auto completion = std::make_shared<Completion>(weak_from_this(), false);
  MemoryRegion region;
  if (const Outcome problem = attempt([&] { region = engine_->regions().remove_exposed(address, length); })) {
    metrics_.count_error(problem->code());
    throw blame(protocol::Operation(Verb::kWithdraw), *problem);
  }
  protocol::Operation& op = engine_->state().begin(Verb::kWithdraw);
  completion->set_id(op.id);
  op.completion = completion;
  const Range addresses = region.addresses;
  on_removed(std::move(region));
  const auto on_unmapped = [this, id = op.id] { protocol::regions::on_quiet(engine_->state(), id); };
  op.number = await_unmapping(addresses, on_unmapped) ? 1 : 0;
  engine_->withdraw(op, addresses);
  return Completion::handle(completion);
}

void Executor::cancel(protocol::OpId op, const Error& why) {
  const LockedScope turn(*this);
  engine_->cancel(op, why);
}

std::optional<std::vector<std::string>> Executor::readers(protocol::OpId op) {
  const LockedScope turn(*this);
  const protocol::Operation* found = engine_->state().ops.find(op);
  return found != nullptr ? std::optional(found->offer.readers_so_far()) : std::nullopt;
}

void Executor::acknowledge(protocol::OpId stream, protocol::OpId write) {
  const LockedScope turn(*this);
  protocol::streams::acknowledge(engine_->state(), stream, write);
}

void Executor::grow(protocol::OpId op, std::uint64_t bytes) {
  const LockedScope turn(*this);
  engine_->grow(op, bytes);
}

void Executor::give_back(protocol::Operation& received) {
  const Manifest& manifest = *received.pull.manifest;
  auto item = std::make_unique<protocol::Item>(
      protocol::Item::Kind::kTensors,
      std::make_shared<Manifest>(Manifest{manifest.tensors, received.result.metadata, manifest.ties}),
      Layout::of(received.result.tensors));
  item->tensors = std::move(received.result.tensors);
  const LockedScope turn(*this);
  protocol::returns::keep(engine_->state(), received, engine_->state().items.add(std::move(item)));
}

void Executor::hand_on(const std::shared_ptr<const CopyJob>& job) {
  Outcome problem;
  {
    const LockedScope turn(*this);
    if (backend_ != nullptr) problem = attempt([&] { backend_->submit(job); });
  }
  if (problem) job->transfer->end(problem);
}

void Executor::log_later(LogLevel level, const std::string& line) {
  if (options_.log) deferred_.logs.emplace_back(level, printable(line, 2000));
}

// An action that fails, as for want of memory, fails the operation or the lease that it is for.
void Executor::settle() {
  protocol::State& state = engine_->state();
  bool has_answered = false;
  do {
    while (const auto action = engine_->next_action()) {
      // A peer that waits need not wait for the bookkeeping too.
      if (action->kind == ActionKind::kFinish && backend_ != nullptr && !std::exchange(has_answered, true))
        backend_->flush();
      const Outcome problem = attempt([&] { perform(*action); });
      if (problem && action->kind == ActionKind::kDial)
        engine_->dial_failed(state.peers.find_by_id(action->id)->address, *problem, false);
      if (!problem || action->kind <= ActionKind::kExtendPermit) continue;
      if (protocol::Lease* lease = state.leases.all.find(action->id))
        protocol::offers::deny(state, *lease, *problem);
      engine_->cancel(action->id, *problem);
    }
    if (backend_ != nullptr) backend_->flush();
  } while (!state.actions.empty());
  for (const std::string& line : state.warnings) log_later(LogLevel::kWarning, line);
  state.warnings.clear();
}

void Executor::perform(protocol::Action action) {
  protocol::State& state = engine_->state();
  protocol::Operation* op = state.ops.find(action.id);
  if (action.kind == ActionKind::kFinish) return finish(*op);
  if (action.kind == ActionKind::kReport) return report(*op);
  if (action.kind == ActionKind::kStaged)
    return void(deferred_.staged.emplace_back(op->completion, op->offer.is_staged));
  if (backend_ == nullptr) return;
  if (action.kind == ActionKind::kDial) return backend_->dial(state.peers.find_by_id(action.id)->address);
  if (action.kind <= ActionKind::kExtendPermit) {
    const protocol::Session& session = *state.peers.session(action.id);
    return action.kind == ActionKind::kHangUp
               ? backend_->hang_up(session.id, session.ending.value(), session.is_trouble)
               : session.permit->extend(action.until);
  }
  const Copies copies(*this, state, *backend_);
  if (protocol::Lease* lease = state.leases.all.find(action.id)) {
    if (action.kind == ActionKind::kOpenLease) return copies.open(*lease);
    return action.kind == ActionKind::kGrowLease ? copies.grow(*lease) : copies.close(*lease);
  }
  if (op == nullptr) return;
  if (action.kind == ActionKind::kStartCopy) return copies.start(*op);
  if (action.kind == ActionKind::kResumeCopy) return copies.resume(*op);
  action.kind == ActionKind::kStartSum ? copies.sum(*op) : copies.stop(*op);
}

void Executor::report(protocol::Operation& op) {
  if (!op.completion || (op.verb != Verb::kWatch && op.stage != protocol::Stage::kUnfenced)) return;
  const Outcome outcome = op.verb == Verb::kWatch ? std::nullopt : Outcome(blame(op, unfenced(op)));
  if (outcome) metrics_.count_error(outcome->code());
  deferred_.reports.emplace_back(std::move(op.completion), outcome);
}

void Executor::finish(protocol::Operation& op) {
  protocol::State& state = engine_->state();
  if (op.outcome && op.completion && !is_usual_end(op)) metrics_.count_error(op.outcome->code());
  // By the time of the turn, an operation that ends in its first would have taken none.
  if (const std::uint64_t received = op.outcome ? 0 : metrics_.count_success(op, now())) {
    if (protocol::Session* session = state.peers.session(op.session)) session->bytes_received += received;
  }
  note_origin(state, op);
  if (op.trace) attempt([&] { trace(op); });
  const protocol::Operation* parent = op.parent != 0 && op.completion ? state.ops.find(op.parent) : nullptr;
  if (parent != nullptr && parent->completion) op.completion->precede(parent->completion);
  deferred_.ended.push(engine_->take(op));
  if (op.item == nullptr) return;
  if (op.item->kind == protocol::Item::Kind::kPooled) return void(op.pool = state.items.pool());
  protocol::Item& item = *std::exchange(op.item, nullptr);
  op.result.tensors = item.holders == 1 ? std::move(item.tensors) : item.tensors;
  state.items.let_go(item);
}

void Executor::trace(const protocol::Operation& op) {
  Span span = span_of(engine_->state(), op);
  if (!is_usual_end(op)) span.error = op.outcome;
  deferred_.spans.emplace_back(op.trace->sink, std::move(span));
}

// Memory is let go before a status is given, so that a caller who sees the status also sees the room.
void Executor::end_turn(std::unique_lock<std::mutex>& lock) noexcept {
  attempt([this] { settle(); });
  attempt([this] { on_settled(); });
  DeferredWork work = std::move(deferred_);
  auto items = std::move(engine_->state().items.released());
  lock.unlock();
  items.clear();
  work.released.clear();
  for (const auto& log : work.logs) {
    const ReserveScope callers_code(false);
    attempt([&] { options_.log(log.first, log.second); });
  }
  for (auto& traced : work.spans) {
    const ReserveScope callers_code(false);
    attempt([&] { traced.first(std::move(traced.second)); });
  }
  for (const auto& [completion, is_copied] : work.staged) completion->set_staged(is_copied);
  for (const auto& [completion, outcome] : work.reports) completion->finish(outcome, nullptr);
  while (auto op = work.ended.pop()) complete(std::move(op));
}

void Executor::complete(std::unique_ptr<protocol::Operation> op) {
  op->details.reset();
  op->trace.reset();
  op->stream_wait.reset();
  op->transfer.reset();
  op->pull.grant.reset();
  std::string().swap(op->pull.payload);
  op->remote.list.reset();
  Outcome outcome = op->pool ? attempt([&] { place_result(*op, std::exchange(op->pool, {})); }) : op->outcome;
  const auto completion = std::move(op->completion);
  if (!completion) return;
  if (outcome) attempt([&] { outcome = blame(*op, *outcome); });
  completion->finish(std::move(outcome), std::move(op));
}

// The operation's hold on its item passes to the tensors. If they cannot be mapped, the item stays for a
// retry.
void Executor::place_result(protocol::Operation& op, const std::shared_ptr<Pool>& pool) {
  protocol::Item& item = *std::exchange(op.item, nullptr);
  std::shared_ptr<void> owner;
  const Outcome problem = attempt([&] {
    op.result.tensors = protocol::place(*item.manifest, *pool, item.slot);
    const auto let_go = [weak = weak_from_this(), &item, pool, slot = item.slot] {
      enter(weak, [&](Executor& self) { self.engine_->state().items.let_go(item); });
    };
    owner = cuda::stream_aware_owner(op.result.tensors.empty() ? nullptr : op.result.tensors.front().data,
                                     let_go);
  });
  if (problem) {
    const LockedScope turn(*this);
    op.receives() ? protocol::returns::keep(engine_->state(), op, item) : engine_->state().items.let_go(item);
    throw Error(*problem);
  }
  for (Tensor& tensor : op.result.tensors) {
    tensor.owner = owner;
    tensor.read_only = !op.content.empty();
  }
}

}  // namespace towline
