#include "ledger.h"

#include "protocol/writes.h"

namespace towline::sim {
namespace {

// For a few threads' stays inside gates, and for work that spills into later turns.
constexpr Duration kSlack = 10ms;

}  // namespace

Ledger::Ledger(Process& process) : process_(process), schedule_(process.schedule()) {
  process_.observers.emplace_back([this] {
    for (auto& [id, entry] : entries_) observe(id, entry);
  });
}

Duration Ledger::any_timeout() {
  if (schedule_.one_in(10)) return 0s;
  return 1ns + (schedule_.one_in(3) ? schedule_.any_scale(300ms) : schedule_.up_to(1500ms));
}

std::string Ledger::any_address() {
  const Host& host = schedule_.pick(process_.network().hosts());
  return host.address(schedule_.one_in(16));
}

OpId Ledger::start(Expectation expectation, Call call) {
  const bool stages = call.stages;
  if (call.memory && call.memory->unwritten == 0 && expectation.buffer != nullptr && !expectation.is_spared &&
      schedule_.one_in(12)) {
    queue_stream_work(expectation, call);
  }
  std::optional<Op> op;
  if (const Outcome problem =
          process_.run([&] { return attempt([&] { op = process_.start(std::move(call)); }); })) {
    require(problem->reason() != Reason::kOutOfResources, problem->what());
    if (expectation.on_status) expectation.on_status({problem, {}, {}});
    return 0;
  }
  const OpId id = follow(std::move(expectation), op.value());
  if (const auto found = entries_.find(id); found != entries_.end()) {
    found->second.is_staging = stages;
    observe(id, found->second);
  }
  return id;
}

// The buffer gets its bytes only from that work.
void Ledger::queue_stream_work(Expectation& expectation, const Call& call) {
  const Buffer& buffer = *expectation.buffer;
  const auto restore = [this, &buffer, bytes = buffer.bytes()] {
    require(buffer.holds(kUnwritten), "no byte lands before the work on the stream has ended");
    bytes.copy(buffer.data, bytes.size());
    schedule_.saw("a call waited for its stream");
  };
  buffer.fill(kUnwritten);
  const Duration takes = schedule_.any_scale(300ms);
  process_.stream_work = {takes, restore};
  if (!call.op->waits() && (call.stages || call.op->verb == protocol::Verb::kTake))
    expectation.allowed += takes;
}

OpId Ledger::follow(Expectation expectation, const Op& op) {
  const OpId id = latest_ = Completion::of(op).id();
  if (schedule_.traces()) schedule_.trace(process_.host().address(), " begins ", expectation.verb, ' ', id);
  Entry& entry = entries_.emplace(id, Entry{std::move(expectation), op, schedule_.now()}).first->second;
  allow(entry, entry.expectation.allowed);
  process_.later(entry.due - schedule_.now(), [this, id] { expect_end(id); });
  process_.run([&] { op.on_done([this, id] { on_done(id); }); });
  return id;
}

const Op* Ledger::find(OpId id) const {
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : &found->second.op;
}

// The latest are the likeliest to be in mid-transfer.
void Ledger::cancel_any() {
  if (entries_.empty()) return;
  const auto latest = entries_.find(latest_);
  auto& [id, entry] = latest != entries_.end() && schedule_.one_in(2) ? *latest : schedule_.pick(entries_);
  if (entry.expectation.is_spared) return;
  entry.is_cancelled = true;
  entry.due = schedule_.now();
  process_.later(0s, [this, cancelled = id] { expect_end(cancelled); });
  process_.run([op = entry.op] { op.cancel_async(); });
}

void Ledger::allow(Entry& entry, Duration span) const {
  if (!entry.is_cancelled) entry.due = std::max(entry.due, schedule_.now() + span + span / 1000);
}

// Only the record shows the moments from which a call has more time: its source is in the pool, a lease of
// its offer has begun, its take has found a delivery, or its get that does not wait has come a step further.
void Ledger::observe(OpId id, Entry& entry) {
  using protocol::Verb;
  const protocol::Operation* op = process_.state().ops.find(id);
  if (op == nullptr || op->is_ending()) return;
  const Duration max_lease = process_.state().max_lease;
  if (op->offer.is_staged && std::exchange(entry.is_staging, false)) {
    entry.expectation.buffer->free();
    allow(entry, op->verb == Verb::kPut ? op->offer.ttl : op->waits() ? 0s : max_lease);
  }
  std::uint64_t milestone = 0;
  if (op->verb == Verb::kPut && !op->offer.leases.empty()) milestone = op->offer.leases.back()->id;
  if (op->verb == Verb::kTake && op->role == protocol::Role::kPull) milestone = 1;
  if (op->verb == Verb::kGet && !op->waits()) milestone = static_cast<std::uint64_t>(op->stage);
  if (std::exchange(entry.milestone, milestone) != milestone && milestone != 0)
    allow(entry, op->verb == Verb::kTake && op->waits() ? protocol::kFenceTimeout : max_lease);
}

// A frozen process reports when it thaws. A stalled thread is waited for only so long, unless it copies into
// the pool. A write that a thaw finds unanswered still waits for its permit to lapse.
void Ledger::expect_end(OpId id) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  const Entry& entry = found->second;
  const std::string_view verb = entry.expectation.verb;
  const Time overdue = std::max(entry.due, process_.thaws_at());
  const Time latest = entry.is_staging && !entry.is_cancelled ? kNever : overdue + protocol::kFenceTimeout;
  const Duration lapse =
      verb == "write" || verb == "unregister" ? protocol::writes::kPermit + protocol::writes::kGrace : 0s;
  const Time limit = std::clamp(process_.stalled_until(), overdue, latest) + lapse + kSlack;
  require(schedule_.now() < limit, "promise 3: ", verb, ' ', id, " ends by its deadline");
  process_.later(limit - schedule_.now(), [this, id] { expect_end(id); });
}

void Ledger::on_done(OpId id) {
  if (!process_.is_alive()) return;
  const auto found = entries_.extract(id);
  if (!found) return require(false, "an operation ends once");
  const Expectation& expectation = found.mapped().expectation;
  Status status{{}, {}, found.mapped().op};
  const Outcome& error = status.error = attempt([&] { status.item = status.op->result(); });
  if (schedule_.traces())
    schedule_.trace(process_.host().address(), " ends ", expectation.verb, ' ', id, ": ",
                    error ? error->what() : "done");
  schedule_.saw(std::string(expectation.verb).append(": ").append(error ? name(error->code()) : "done"));
  if (error) {
    require(*error->what() != '\0' && error->reason() != Reason::kOutOfResources &&
                error->code() != Code::kPending,
            "promise 3: an error has a type and a cause, unlike: ", error->what());
    require(error->code() != Code::kCorrupt, "promise 2: sound bytes pass their checksum");
  }
  const bool is_unfenced = error && error->code() == Code::kUnfenced;
  require(!is_unfenced || schedule_.now() < std::max(process_.stalled_until(), process_.thaws_at()) + kSlack,
          "promise 1: only a stuck thread leaves an operation unfenced");
  if (expectation.on_status) expectation.on_status(status);
  if (expectation.buffer != nullptr && !is_unfenced) expectation.buffer->free();
}

}  // namespace towline::sim
