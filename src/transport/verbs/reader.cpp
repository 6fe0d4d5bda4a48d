#include "transport/verbs/reader.h"

#include "base/safeguard.h"
#include "memory/copy.h"
#include "memory/cuda/backing.h"
#include "transport/verbs/endpoints.h"

namespace towline::verbs {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr std::size_t kMostJobs = 64;
constexpr std::uint64_t kWindowBytes = QueuePair::kChains * QueuePair::kChainBytes;
// A peer's NIC answers even while its process hangs, so a window drains in microseconds. One that takes this
// long has lost its link.
constexpr Duration kDrainTimeout = milliseconds(200);
constexpr Duration kPauseForRing = milliseconds(50);
// Where an end is crowded, pairs are closed after that long without use. Idle ones check that at this period.
constexpr Duration kIdlePairLife = seconds(1);
constexpr Duration kCrowdCheckPeriod = seconds(10);

}  // namespace

VerbsReader::VerbsReader(std::shared_ptr<Path> path, net::Stream stream, std::shared_ptr<NodeResources> node,
                         protocol::SessionId session, std::shared_ptr<ChunkQueue> queue)
    : StagingClient(std::move(stream), std::move(node), session, std::move(queue), wire::kStageBytes),
      path_(std::move(path)) {}

std::uint64_t VerbsReader::room() const {
  if (!rails_ || jobs_.size() >= kMostJobs || StagingClient::room() == 0 || paused_until_ != Time()) return 0;
  const std::uint64_t most =
      rails_->count(Rail::State::kUp) * kWindowBytes + wire::kStageSlots * wire::kStageBytes;
  return bytes_ < most ? wire::kStageBytes : 0;
}

void VerbsReader::post(ChunkRequest chunk) { bytes_ += jobs_.emplace_back(std::move(chunk)).bytes; }

Endpoint::Wait VerbsReader::poll(Time now) {
  if (!std::exchange(has_surveyed_, true)) ask(wire::Survey{});
  bool has_moved = rails_ && advance_jobs(now);
  if (paused_until_ != Time() && now >= paused_until_) {
    paused_until_ = {};
    has_moved = true;
  }
  if (has_moved) moved_at_ = now;
  Time until = rails_ ? retire(now) : kNever;
  if (!jobs_.empty() || paused_until_ != Time() || (rails_ && rails_->are_changing()))
    until = now - moved_at_ < kSpinTime ? Time::min() : now + kPollPeriod;
  Wait wait = StagingClient::poll(now);
  wait.until = has_moved ? Time::min() : std::min(wait.until, until);
  return wait;
}

bool VerbsReader::fence() {
  is_fencing_ = true;
  if (!rails_) return true;
  const Outcome problem = attempt([this] {
    rails_->close_all();
    advance_jobs(Clock::now());
  });
  if (problem || !jobs_.empty() || !rails_->are_closed()) return false;
  dispose(rings_);
  return true;
}

void VerbsReader::on_message(wire::Message&& message) {
  if (auto* ports = std::get_if<wire::Ports>(&message); ports != nullptr && !rails_) {
    rails_ = std::make_unique<Rails>(*path_, std::move(*ports), *this, session(),
                                     [this](const wire::Join& join) { ask(join); });
  } else if (const auto* joined = std::get_if<wire::Joined>(&message); joined != nullptr && rails_) {
    rails_->on_joined(*joined);
  } else {
    StagingClient::on_message(std::move(message));
  }
}

void VerbsReader::on_staged(const wire::Staged& staged, const Outcome& why_no_ring) {
  Job& job = *std::ranges::find(jobs_, staged.slot, &Job::slot);
  job.step = why_no_ring ? lack_ring(job, *why_no_ring) : take_staged(job, staged);
}

bool VerbsReader::advance_jobs(Time now) {
  bool has_moved = rails_->poll(now);
  for (auto job = jobs_.begin(); job != jobs_.end();) {
    for (Step before = Step::kOver;
         job->step != before && job->step != Step::kOver && !job->task.is_running();) {
      before = job->step;
      job->step = advance(*job, now);
      has_moved = has_moved || job->step != before;
    }
    if (job->step != Step::kOver) {
      ++job;
      continue;
    }
    free_slot(job->slot, now);
    bytes_ -= job->bytes;
    job = jobs_.erase(job);
    has_moved = true;
  }
  return has_moved;
}

VerbsReader::Step VerbsReader::advance(Job& job, Time now) {
  if (job.step == Step::kReading) return read(job, now);
  if (job.step == Step::kLanding) return finish(job);
  if (job.step == Step::kChecking) {
    if (const Outcome problem = attempt([&] { job.task.take(); })) job.transfer().end(problem);
    return Step::kNew;
  }
  if (job.step == Step::kConfirming) return confirm(job, now);
  // Its slot is the source's until that has answered.
  if (job.step == Step::kStaging && !is_fencing_) return Step::kStaging;
  if (is_fencing_ || job.transfer().gate().is_closed()) return Step::kOver;
  if (job.step == Step::kPreparing) return stage(job);
  if (job.plan().keys == Plan::Keys::kUnchecked || job.plan().keys == Plan::Keys::kChecking)
    return check_keys(job);
  return job.bytes == 0 ? start_confirming(job) : start(job, now);
}

// The first chunk has them checked, and the others wait for that.
VerbsReader::Step VerbsReader::check_keys(Job& job) {
  if (job.plan().keys == Plan::Keys::kChecking) return Step::kNew;
  job.plan().keys = Plan::Keys::kChecking;
  job.task = {*this, [&job] { job.plan().check_keys(job.transfer().destination()); }};
  return Step::kChecking;
}

VerbsReader::Step VerbsReader::start(Job& job, Time now) {
  const Plan& plan = job.plan();
  // Where there is no TCP to turn to, a transfer that finds all rails lost tries them once more.
  if (!rails_->has_hope({}) && path_->is_required() && plan.take_second_chance()) rails_->forgive();
  if (path_->is_unreachable(plan.ends()) && !TOWLINE_WITHOUT(remembering_unreachable_memory))
    plan.give_up_keys();
  plan.check_fabrics(rails_->board(), path_->fabric()->inbox());
  job.route = plan.route_at(job.chunk->range.offset);
  job.failures = plan.failures();
  if (job.route == nullptr || !rails_->has_hope({})) {
    if (!rails_->has_hope({})) rails_->choose({}, now);
    return detour(job);
  }
  if (!job.route->is_staged_at_source && !job.route->is_staged_here) return start_reading(job);

  job.slot = take_slot();
  if (job.slot == kNoStageSlot) return Step::kNew;
  return job.route->is_staged_here ? take_ring(job, now) : Step::kPreparing;
}

VerbsReader::Step VerbsReader::take_ring(Job& job, Time now) {
  const int device = job.transfer().destination().stretch_at(job.chunk->range.offset).device;
  const bool on_host = job.route->keeps_off_gpus || device == kHost;
  std::shared_ptr<StagingRing>& ring = rings_[{device, on_host}];
  const Outcome problem = attempt([&] {
    if (!ring)
      ring = std::make_shared<StagingRing>(node().staging, wire::kStageBytes,
                                           ring_maker(path_->fabric(), device, on_host, false));
  });
  if (problem) return lack_ring(job, *problem);
  job.ring = ring;
  note_own_ring(now);
  if (!ring->is_ready()) job.task = {*this, [&job] { job.ring->prepare(); }};
  return Step::kPreparing;
}

VerbsReader::Step VerbsReader::stage(Job& job) {
  if (const Outcome problem = attempt([&] { job.task.take(); })) return lack_ring(job, *problem);
  if (job.route->is_staged_here)
    job.own_slot.emplace(dynamic_cast<const MemoryKeys&>(*job.ring->exported()).for_writing());
  if (!job.route->is_staged_at_source) return start_reading(job);
  ask_to_stage(job.slot, job.chunk, job.route->keeps_off_gpus);
  return Step::kStaging;
}

VerbsReader::Step VerbsReader::take_staged(Job& job, const wire::Staged& staged) {
  if (staged.answer != wire::Answer::kHeld) {
    job.chunk.complete(staged.answer);
    return Step::kOver;
  }
  job.source_slot.emplace(staged.region);
  return start_reading(job);
}

// Rings come back within moments, but NICs that refuse one will go on doing so.
VerbsReader::Step VerbsReader::lack_ring(Job& job, const Error& why) {
  if (why.reason() != Reason::kNoRoom) {
    path_->note_staging(why.what());
    job.plan().give_up(job.route);
    return Step::kOver;
  }
  if (!path_->is_required()) return detour(job);
  paused_until_ = Clock::now() + kPauseForRing;
  return Step::kOver;
}

VerbsReader::Step VerbsReader::detour(Job& job) {
  if (path_->is_required()) {
    job.transfer().end(make_error(Code::kUnavailable, Reason::kNoTransport,
                                  "transport is rdma, and no way over RDMA works: ", path_->problems()));
  } else {
    job.transfer().note_route(is_local() ? Route::kRing : Route::kStream);
    StagingClient::post(std::move(job.chunk));
  }
  return Step::kOver;
}

VerbsReader::Step VerbsReader::start_reading(Job& job) {
  const auto side = [&](const std::optional<KeyedMemory>& slot, const std::optional<KeyedMemory>& own) {
    return slot ? Chains::Side{*slot, job.slot * wire::kStageBytes}
                : Chains::Side{own.value(), job.chunk->range.offset};
  };
  const Chains::Side from = side(job.source_slot, job.plan().source);
  const Chains::Side to = side(job.own_slot, job.plan().destination);
  job.batch.chains.emplace(from, to, job.bytes);
  job.batch.distances = {to.memory.distances({to.offset, job.bytes}),
                         from.memory.distances({from.offset, job.bytes})};
  return Step::kReading;
}

VerbsReader::Step VerbsReader::read(Job& job, Time now) {
  Batch& batch = job.batch;
  const Plan& plan = job.plan();
  bool goes_on = !has_stopped(job, now) && !batch.is_cut;
  if (goes_on && batch.chains.value().left() > 0) {
    // A NIC that lacks the key to some memory may still reach a ring.
    if (!rails_->has_hope(batch.distances) && rails_->has_hope({})) plan.give_up(job.route);
    goes_on = job.route == plan.route_at(job.chunk->range.offset) && rails_->has_hope(batch.distances);
    if (goes_on) rails_->post(batch, job.transfer().gate(), now);
  }
  if (batch.in_flight > 0 || (goes_on && batch.chains.value().left() > 0)) return Step::kReading;
  if (batch.is_suspect) plan.note_failure(job.failures);
  job.is_whole = goes_on;
  return start_landing(job);
}

// Takes the pass. Once the gate has closed, it gives the job's READs a moment to drain, and then stops them.
bool VerbsReader::has_stopped(Job& job, Time now) {
  Gate& gate = job.transfer().gate();
  if (!job.pass && !TOWLINE_WITHOUT(pass_while_reads_fly)) job.pass.emplace(gate);
  if (Gate::Pass{gate}) return is_fencing_;
  if (job.drain_by == kNever) {
    path_->fabric()->reads_abandoned += job.batch.in_flight;
    job.drain_by = now + kDrainTimeout;
  }
  // The writer of a permit that has run out is about to report its failure, so there is no time to drain.
  const bool is_urgent = !gate.is_in_time();
  if (is_urgent || now >= job.drain_by) rails_->abandon(job.batch, is_urgent);
  return true;
}

VerbsReader::Step VerbsReader::start_landing(Job& job) {
  // One flush serves all earlier writes, so it is left to the last chunk that is reading, unless each chunk
  // is passed on as it lands.
  const auto flushes_later = [&](const Job& other) {
    return &other != &job && other.step == Step::kReading && !other.own_slot && other.pass && *other.pass &&
           other.chunk->plan == job.chunk->plan && !job.transfer().is_observed();
  };
  if (job.own_slot ? !job.is_whole : job.plan().gpus.empty() || std::ranges::any_of(jobs_, flushes_later))
    return Step::kLanding;
  if (job.own_slot) job.pass.reset();
  job.task = {*this, [&job] {
                Transfer& transfer = job.transfer();
                if (job.own_slot) {
                  if (job.ring->device() != kHost) cuda::driver().flush_nic_writes(job.ring->device());
                  job.chunk.write([&] {
                    scatter(job.ring->data(job.slot), transfer.destination(), job.chunk->range,
                            transfer.gate(), job.ring->device());
                  });
                } else {
                  for (const int gpu : job.plan().gpus) cuda::driver().flush_nic_writes(gpu);
                  // The NIC has written to the pages that were there when the keys were checked.
                  if (!TOWLINE_WITHOUT(check_after_a_read)) cuda::check_backing(transfer.destination());
                }
              }};
  return Step::kLanding;
}

VerbsReader::Step VerbsReader::finish(Job& job) {
  const Outcome problem = attempt([&] { job.task.take(); });
  job.pass.reset();
  if (problem) job.transfer().end(problem);
  if (problem || !job.is_whole) return Step::kOver;
  if (job.plan().note_success() && job.plan().ends() != std::pair<std::uint64_t, std::uint64_t>())
    path_->note_unreachable(job.plan().ends());
  job.transfer().count(job.source_slot ? Route::kRdmaStaged : Route::kRdma, job.bytes);
  if (job.source_slot || job.own_slot) job.transfer().count_staged_for_nics(job.bytes);
  if (job.source_slot && job.own_slot) path_->note_staging({});
  if (job.source_slot) job.transfer().note_route(Route::kRdmaStaged);
  job.chunk.complete(job.source_slot ? wire::Answer::kHeld : wire::Answer::kLent);
  return Step::kOver;
}

// This follows the completion of every READ of the transfer, in whatever order they ended.
VerbsReader::Step VerbsReader::start_confirming(Job& job) {
  if (job.plan().source && rails_->count(Rail::State::kUp) > 0)
    return rails_->post_word(job.batch, job.plan().lease.word) ? Step::kConfirming : Step::kNew;
  StagingClient::post(std::move(job.chunk));
  return Step::kOver;
}

VerbsReader::Step VerbsReader::confirm(Job& job, Time now) {
  const bool is_stopped = has_stopped(job, now);
  if (job.batch.in_flight > 0) return Step::kConfirming;
  job.pass.reset();
  if (is_stopped || job.batch.is_cut) return Step::kOver;
  const std::uint64_t stamp = job.plan().lease.stamp;
  const bool holds = (job.batch.word == stamp && stamp != 0) || TOWLINE_WITHOUT(lease_word_over_rdma);
  job.chunk.complete(holds ? wire::Answer::kHeld : wire::Answer::kLeaseEnded);
  return Step::kOver;
}

Time VerbsReader::retire(Time now) {
  // Even where rings are short, a chunk that has just ended may be followed by another.
  const Time next =
      retire_rings(now, is_source_short() || node().staging.is_short() ? kPollPeriod : kRingLife);
  if (!jobs_.empty() || rails_->are_closed()) return next;
  const bool has_rested = now - moved_at_ >= kIdlePairLife;
  if (has_rested && rails_->is_crowded() && !rails_->are_changing()) rails_->close_all();
  return std::min(next, now + (has_rested ? kCrowdCheckPeriod : kIdlePairLife));
}

std::shared_ptr<StreamEndpoint> make_reader(std::shared_ptr<Path> path, net::Stream stream,
                                            std::shared_ptr<NodeResources> node, protocol::SessionId session,
                                            std::shared_ptr<ChunkQueue> queue) {
  return std::make_shared<VerbsReader>(std::move(path), std::move(stream), std::move(node), session,
                                       std::move(queue));
}

}  // namespace towline::verbs
