#include "transport/exporter.h"

#include <algorithm>

#include "base/threads.h"

namespace towline {

Exporter::Exporter(std::shared_ptr<Pool> pool, const RegionTable& regions, std::uint64_t incarnation,
                   const Options& options)
    : pool_(std::move(pool)),
      regions_(regions),
      board_(incarnation),
      is_isolated_(options.isolate),
      shows_neighbours_(!options.isolate && (pool_->file() >= 0 || pool_->device() != kHost) &&
                        board_.memory().file() >= 0),
      attach_limit_(options.attach_limit) {}

std::vector<int> Exporter::files() const {
  if (!shows_neighbours_) return {};
  return pool_->file() >= 0 ? std::vector{board_.memory().file(), pool_->file()}
                            : std::vector{board_.memory().file()};
}

ExportSet Exporter::open(protocol::RemoteRequestId lease, const Layout& source, Transport transport,
                         wire::Abilities reader, wire::Grant& grant, const ExportMap& shareable) {
  const bool suits_the_ring = transport == Transport::kShm && source.device() == kHost &&
                              !source.lies_within(pool_->addresses()) &&
                              (source.size() > attach_limit_ || source.is_fine());
  grant.chooses_staging = suits_the_ring || stages_on_purpose(source, transport);
  if (transport == Transport::kShm && !shows_neighbours_) return {};
  for (const RouteRule& rule : kRouteTable) {
    if (rule.transport != transport || rule.granted == wire::Route::kFetched) continue;
    std::optional<Coverage> coverage = try_rule(rule, source, reader, shareable);
    const std::optional<LeaseWord> word = coverage && source.fits_in_a_grant() ? board_.post() : std::nullopt;
    if (!word) continue;
    words_.emplace(lease, *word);
    grant.route = rule.granted;
    grant.segments = rule.route == Route::kMapped ? source.rebased(pool_->addresses().offset, 0) : source;
    grant.word = word->word;
    grant.stamp = word->stamp;
    grant.keys = wire::remote_keys(coverage->exports);
    grant.stretches = std::move(coverage->stretches);
    if (!coverage->exports.empty()) exports_.emplace(lease, coverage->exports);
    return std::move(coverage->exports);
  }
  return {};
}

std::optional<Coverage> Exporter::try_rule(const RouteRule& rule, const Layout& source,
                                           wire::Abilities reader, const ExportMap& shareable) const {
  const Place place = source.device() != kHost                 ? kOnGpu
                      : source.lies_within(pool_->addresses()) ? kInPool
                                                               : kInHost;
  if ((rule.sources & place) == 0 || (rule.needs_ability != nullptr && !(reader.*rule.needs_ability)) ||
      (!rule.takes_short_runs && source.is_fine()) ||
      (rule.route == Route::kAttach && source.size() > attach_limit_)) {
    return std::nullopt;
  }
  if (rule.route == Route::kCudaIpc) return cover_for_mapping(source, shareable);
  if (rule.route != Route::kRdma) return Coverage();
  Coverage coverage = regions_.cover(source, false, Right::kRead);
  return coverage.exports.empty() ? std::nullopt : std::optional(std::move(coverage));
}

// The pool is registered with the NICs a moment after its first use.
bool Exporter::stages_on_purpose(const Layout& memory, Transport transport) const {
  return is_isolated_ ||
         (transport == Transport::kRdma &&
          (memory.is_fine() || (pool_->awaits_export && memory.lies_within(pool_->addresses()))));
}

// A reader maps each export by itself, so only a segment of one run may span several.
Coverage Exporter::cover_for_mapping(const Layout& source, const ExportMap& shareable) const {
  std::vector<ExportMap::Entry> entries = shareable.entries();
  for (auto& one : regions_.cover(source, true, Right::kRead).exports)
    entries.push_back({one->addresses, one});
  const ExportMap exported(std::move(entries));
  Coverage coverage;
  const ExportMap::Entry* latest = nullptr;
  source.visit({0, source.size()}, [&](const Layout::Placed& placed) {
    const auto is_exported = [&] {
      return exported.walk(placed.extent, placed.strided == nullptr, latest, [](const auto&, Range) {})
                 .length == 0;
    };
    coverage.stretches.add(placed.payload.length, placed.device == kHost ? Reach::kOnHost
                                                  : is_exported()        ? Reach::kDirect
                                                                         : Reach::kStaged);
  });
  if (coverage.stretches.list.size() > Stretches::kMost) return {{}, {{{source.size(), Reach::kOnHost}}}};
  for (const auto& [addresses, one] : exported.entries()) {
    if (coverage.exports.empty() || coverage.exports.back() != one) coverage.exports.push_back(one);
  }
  return coverage;
}

void Exporter::close(protocol::RemoteRequestId lease) {
  if (const auto word = words_.extract(lease)) board_.revoke(word.mapped());
}

ExportSet Exporter::released(protocol::RemoteRequestId lease) {
  const auto held = exports_.extract(lease);
  if (!held) return {};
  ExportSet mapped;
  ExportSet of_nics;
  for (auto& one : held.mapped()) {
    if (one->is_retired) (one->is_mapped() ? mapped : of_nics).push_back(std::move(one));
  }
  if (!of_nics.empty()) dispose(of_nics);
  return mapped;
}

void Exporter::end_session(protocol::SessionId session) {
  for (auto at = exports_.lower_bound({session, 0}); at != exports_.end() && at->first.session == session;)
    released(at++->first);
}

}  // namespace towline
