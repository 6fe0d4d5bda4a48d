#include "transport/verbs/plan.h"

#include "base/safeguard.h"
#include "base/threads.h"
#include "memory/cuda/backing.h"
#include "transport/verbs/endpoints.h"

namespace towline::verbs {

Plan::Plan(const wire::Grant& grant, const Layout& layout, const RegionTable& regions, bool isolate)
    : lease{grant.word, grant.stamp} {
  if (grant.route == wire::Route::kRdma && !isolate) {
    source.emplace(grant.segments, grant.keys);
    at_source_ = grant.stretches;
    if (source->layout.size() != layout.size() || !at_source_.fit(layout.size()))
      malformed("the peer granted memory of the wrong size");
  }
  // A NIC pays by the run, so short runs are better unpacked here.
  Coverage coverage = layout.is_fine() ? Coverage() : regions.cover(layout, false, Right::kWrite);
  exports_ = std::move(coverage.exports);
  here_ = std::move(coverage.stretches);
  wire::RemoteKeys own;
  for (const auto& one : exports_) {
    own.push_back(dynamic_cast<const MemoryKeys&>(*one).for_writing());
    if (one->device != kHost && std::ranges::count(gpus, one->device) == 0) gpus.push_back(one->device);
    if (one->buffers) keys = Keys::kUnchecked;
  }
  if (!own.empty()) destination.emplace(layout, std::move(own));
}

// It has the last copy of an export whose memory was unregistered in mid-transfer.
Plan::~Plan() {
  if (std::ranges::any_of(exports_, [](const auto& one) { return one->is_retired.load(); }))
    dispose(exports_);
}

std::uint64_t Plan::chunk_bytes(std::uint64_t offset, std::uint64_t most) const {
  if (source) most = std::min(most, at_source_.at(offset).end - offset);
  return destination ? std::min(most, here_.at(offset).end - offset) : most;
}

const VerbsRoute* Plan::route_at(std::uint64_t offset) const {
  const bool reaches_source = source && at_source_.at(offset).reach == Reach::kDirect;
  const bool reaches_here = destination && keys == Keys::kGood && here_.at(offset).reach == Reach::kDirect;
  const auto* found = std::find_if(kRoutes.begin() + route_, kRoutes.end(), [&](VerbsRoute one) {
    return (one.is_staged_at_source || reaches_source) && (one.is_staged_here || reaches_here);
  });
  return found != kRoutes.end() && failures_ < kMostFailures ? found : nullptr;
}

void Plan::give_up(const VerbsRoute* failed) const {
  route_ = std::max(route_, static_cast<std::size_t>(failed - kRoutes.data()) + 1);
}

void Plan::check_fabrics(const wire::RemoteRegion& at_source, const wire::RemoteRegion& here) const {
  const bool fits = (!source || source->is_of_the_fabric_of(at_source)) &&
                    (!destination || destination->is_of_the_fabric_of(here));
  if (!fits && !TOWLINE_WITHOUT(keys_of_one_fabric)) give_up_keys();
}

void Plan::note_failure(unsigned failures_before) const {
  if (failures_before != failures_) return;
  if (++failures_ == kDirectFailures) give_up_keys();
}

bool Plan::note_success() const {
  return failures_ < kMostFailures && std::exchange(failures_, 0) >= kDirectFailures;
}

std::pair<std::uint64_t, std::uint64_t> Plan::ends() const {
  return {source && !source->keys.empty() ? source->keys.front().id : 0,
          exports_.empty() ? 0 : exports_.front()->id};
}

void Plan::check_keys(const Layout& layout) const {
  const Outcome problem = attempt([&] { cuda::check_backing(layout); });
  const auto is_good = [&](const auto& one) { return cuda::is_of_same_pages(*one, layout); };
  keys = !problem && std::ranges::all_of(exports_, is_good) ? Keys::kGood : Keys::kStale;
  if (problem) throw Error(*problem);
}

std::shared_ptr<const TransferPlan> make_plan(const wire::Grant& grant, const Layout& destination,
                                              const RegionTable& regions, bool isolate) {
  return std::make_shared<Plan>(grant, destination, regions, isolate);
}

}  // namespace towline::verbs
