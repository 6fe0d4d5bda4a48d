#include "transport/verbs/plan.h"

#include "transport/verbs/endpoints.h"
#include "transport/verbs/task.h"

namespace towline::verbs {

Plan::Plan(const wire::Grant& grant, const Layout& layout, const RegionTable& regions, bool isolate)
    : lease{grant.word, grant.stamp} {
  if (grant.route == wire::Route::kRdma && !isolate) {
    source.emplace(grant.segments, grant.keys);
    if (source->layout.size() != layout.size())
      fail(Code::kRefused, Reason::kMalformed, "the peer granted memory of the wrong size");
  }
  // A NIC pays by the run, so short runs are better unpacked here.
  if (!layout.is_fine()) exports_ = regions.exports(layout, Export::Kind::kVerbs, Right::kWrite);
  wire::RemoteKeys keys;
  for (const auto& one : exports_) {
    keys.push_back(dynamic_cast<const MemoryKeys&>(*one).region(one->addresses, Right::kWrite));
    if (one->device != kHost && std::ranges::count(gpus, one->device) == 0) gpus.push_back(one->device);
  }
  if (!keys.empty()) destination.emplace(layout, std::move(keys));
  take_first_route_from(0);
}

// It has the last copy of an export whose memory was unregistered in mid-transfer.
Plan::~Plan() {
  if (std::ranges::any_of(exports_, [](const auto& one) { return one.use_count() == 1; })) dispose(exports_);
}

void Plan::give_up(const VerbsRoute* failed) const {
  if (failed == route()) take_first_route_from(route_ + 1);
}

void Plan::note_failure(unsigned failures_before) const {
  if (failures_before != failures_) return;
  if (++failures_ == kDirectFailures) route_ = std::max(route_, kRoutes.size() - 1);
}

void Plan::take_first_route_from(std::size_t first) const {
  const auto is_open = [this](VerbsRoute one) {
    return (one.is_staged_at_source || source) && (one.is_staged_here || destination);
  };
  for (route_ = first; route_ < kRoutes.size() && !is_open(kRoutes[route_]);) ++route_;
}

std::shared_ptr<const TransferPlan> make_plan(const wire::Grant& grant, const Layout& destination,
                                              const RegionTable& regions, bool isolate) {
  return std::make_shared<Plan>(grant, destination, regions, isolate);
}

}  // namespace towline::verbs
