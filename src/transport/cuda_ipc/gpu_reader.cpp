#include "transport/cuda_ipc/gpu_reader.h"

#include "memory/cuda/device_copy.h"
#include "memory/cuda/own_memory.h"

namespace towline {
namespace {

constexpr std::size_t kMostGpuJobs = 2 * std::size_t{wire::kStageSlots};
// How long a source that is short of rings keeps one without use.
constexpr Duration kShortGpuRingLife = std::chrono::milliseconds(100);

}  // namespace

std::uint64_t GpuReader::room() const { return jobs_.size() < kMostGpuJobs ? StagingClient::room() : 0; }

void GpuReader::post(ChunkRequest chunk) {
  const auto& plan = dynamic_cast<const GpuPlan&>(*chunk->plan);
  const Range range = chunk->range;
  if (range.length == 0) {
    const bool holds = !attempt([&] { plan.confirm(); });
    return chunk.complete(holds ? wire::Answer::kHeld : wire::Answer::kLeaseEnded);
  }
  const Reach way = plan.way_at(range.offset);
  // Its way may have closed since it was cut.
  if (range.length > plan.chunk_bytes(range.offset, kRingSlotBytes)) return;
  way == Reach::kOnHost ? StagingClient::post(std::move(chunk)) : jobs_.push_back({std::move(chunk), way});
}

Endpoint::Wait GpuReader::poll(Time now) {
  const bool has_room = advance_jobs(now);
  const Time until = retire_rings(now, is_source_short() ? kShortGpuRingLife : kRingLife);
  Wait wait = StagingClient::poll(now);
  wait.until = has_room ? Time::min() : std::min(wait.until, until);
  return wait;
}

bool GpuReader::fence() {
  jobs_.remove_if([](const Job& job) { return !job.task.is_running(); });
  return jobs_.empty();
}

void GpuReader::on_message(wire::Message&& message) {
  const auto* shared = std::get_if<wire::Shared>(&message);
  const auto job = std::ranges::find(jobs_, Step::kSharing, &Job::step);
  if (shared == nullptr || job == jobs_.end()) return StagingClient::on_message(std::move(message));
  job->step = on_shared(*job, *shared);
}

void GpuReader::on_staged(const wire::Staged& staged, const Outcome& why_no_ring) {
  Job& job = *std::ranges::find(jobs_, staged.slot, &Job::slot);
  job.step = why_no_ring ? give_up(job, why_no_ring) : take_staged(job, staged);
}

// What one job does may let another go on, so they are gone through until none moves.
bool GpuReader::advance_jobs(Time now) {
  const std::size_t before = jobs_.size();
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (Job& job : jobs_) {
      const Step step = job.task.is_running() ? job.step : advance(job);
      has_moved = std::exchange(job.step, step) != step || has_moved;
      if (step == Step::kOver) free_slot(std::exchange(job.slot, kNoStageSlot), now);
    }
    has_moved = jobs_.remove_if([](const Job& job) { return job.step == Step::kOver; }) > 0 || has_moved;
  }
  return jobs_.size() < before;
}

GpuReader::Step GpuReader::advance(Job& job) {
  if (job.step == Step::kStaging || job.step == Step::kSharing || job.step == Step::kOver) return job.step;
  if (job.step == Step::kCopying) return finish(job);
  if (const Outcome problem = attempt([&] { job.task.take(); })) return give_up(job, problem);
  if (job.chunk->transfer->gate().is_closed() || job.plan().way_at(job.chunk->range.offset) != job.way)
    return Step::kOver;
  if (job.step == Step::kMapping) return Step::kToMap;
  return job.step == Step::kNew && job.way == Reach::kStaged ? stage(job) : map(job);
}

GpuReader::Step GpuReader::stage(Job& job) {
  job.slot = take_slot();
  if (job.slot == kNoStageSlot) return Step::kNew;
  ask_to_stage(job.slot, job.chunk);
  return Step::kStaging;
}

GpuReader::Step GpuReader::take_staged(Job& job, const wire::Staged& staged) {
  if (staged.answer != wire::Answer::kHeld) {
    job.chunk.complete(staged.answer);
    return Step::kOver;
  }
  job.ring = staged.region;
  job.mirror = rings_.mirror(job.ring, job.plan().device_at(job.chunk->range.offset));
  return Step::kToMap;
}

// One job maps at a time, as the others mostly need the same.
GpuReader::Step GpuReader::map(Job& job) {
  GpuPlan::Missing missing;
  if (job.way == Reach::kDirect) missing = job.plan().missing(job.chunk->range);
  if (job.way == Reach::kStaged && !job.mirror->has(job.ring.addresses))
    missing = {&job.ring, job.mirror, {job.ring.addresses}};
  if (missing.region == nullptr) return start_copying(job);
  const auto is_mapping = [](const Job& one) {
    return one.step == Step::kSharing || one.step == Step::kMapping;
  };
  if (std::ranges::any_of(jobs_, is_mapping)) return Step::kToMap;
  job.mirror = missing.mirror;
  if (missing.region->is(Export::Kind::kCudaFiles)) {
    ask(wire::Share{job.chunk->request, missing.region->id, std::move(missing.wanted)});
    return Step::kSharing;
  }
  if (job.mirror->has(job.mirror->original())) return give_up(job, std::nullopt);
  job.task = {*this, [&job, handle = cuda::ipc_handle_in(missing.region->bytes)] {
                job.plan().confirm();
                job.mirror->open(handle);
              }};
  return Step::kMapping;
}

GpuReader::Step GpuReader::on_shared(Job& job, const wire::Shared& shared) {
  const auto files = std::make_shared<std::vector<Fd>>(take_files());
  if (!shared.problem.empty())
    return give_up(job, make_error(Code::kUnavailable, "at the peer, ", printable(shared.problem)));
  if (shared.buffers.empty()) return give_up(job, std::nullopt);
  if (files->size() != shared.buffers.size() || !files->back()) {
    return give_up(job, make_error(Code::kUnavailable, "the files of the peer's GPU memory were dropped",
                                   hint("raise ulimit -n")));
  }
  // Or the same would be asked for ever.
  if (std::ranges::all_of(shared.buffers, [&](Range one) { return one.length == 0 || job.mirror->has(one); }))
    return give_up(job, std::nullopt);
  const int device = job.plan().device_at(job.chunk->range.offset);
  job.task = {*this, [mirror = job.mirror, files, buffers = shared.buffers, device] {
                for (std::size_t at = 0; at < buffers.size(); ++at) {
                  const auto pages = cuda::driver().virtual_memory().import_file(device, (*files)[at]);
                  mirror->map(buffers[at], *pages, TOWLINE_WITHOUT(mapping_read_only));
                }
              }};
  return Step::kMapping;
}

GpuReader::Step GpuReader::start_copying(Job& job) {
  job.task = {*this, [&job] {
                Transfer& transfer = *job.chunk->transfer;
                const Range range = job.chunk->range;
                job.chunk.write([&] {
                  if (job.way == Reach::kDirect) return job.plan().copy(range, transfer.gate());
                  const std::shared_ptr<const cuda::Shifts> shifts = job.mirror->shifts();
                  cuda::copy(
                      job.plan().device_at(range.offset),
                      {Layout::of_run(job.ring.addresses), job.slot * wire::kGpuStageBytes, shifts.get()},
                      {transfer.destination(), range.offset}, range.length, transfer.gate());
                });
              }};
  return Step::kCopying;
}

GpuReader::Step GpuReader::finish(Job& job) {
  job.task.take();
  const bool is_direct = job.way == Reach::kDirect;
  job.chunk->transfer->count(is_direct ? Route::kCudaIpc : Route::kCudaStaged, job.chunk->range.length);
  job.chunk.complete(is_direct ? wire::Answer::kLent : wire::Answer::kHeld);
  return Step::kOver;
}

// A GPU that has failed, or a lease that has ended, leaves no other way either.
GpuReader::Step GpuReader::give_up(Job& job, const Outcome& why) {
  why && why->code() != Code::kUnavailable ? job.chunk->transfer->end(why) : job.plan().give_up(job.way, why);
  return Step::kOver;
}

}  // namespace towline
