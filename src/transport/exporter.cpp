#include "transport/exporter.h"

#include <algorithm>

#include "base/threads.h"

namespace towline {

Exporter::Exporter(std::shared_ptr<Pool> pool, const RegionTable& regions, std::uint64_t incarnation,
                   const Options& options)
    : pool_(std::move(pool)),
      regions_(regions),
      board_(incarnation),
      shows_neighbours_(!options.isolate && (pool_->file() >= 0 || pool_->device() != kHost) &&
                        board_.memory().file() >= 0),
      attach_limit_(options.attach_limit) {}

std::vector<int> Exporter::files() const {
  if (!shows_neighbours_) return {};
  return pool_->file() >= 0 ? std::vector{board_.memory().file(), pool_->file()}
                            : std::vector{board_.memory().file()};
}

void Exporter::open(protocol::RemoteRequestId lease, const Layout& source, Transport transport,
                    wire::Abilities reader, wire::Grant& grant) {
  if (transport == Transport::kShm && !shows_neighbours_) return;
  for (const RouteRule& rule : kRouteTable) {
    if (rule.transport != transport || rule.granted == wire::Route::kFetched) continue;
    std::optional<ExportSet> exports = try_rule(rule, source, reader);
    const std::optional<LeaseWord> word = exports && source.fits_in_a_grant() ? board_.post() : std::nullopt;
    if (!word) continue;
    words_.emplace(lease, *word);
    grant.route = rule.granted;
    grant.segments = rule.route == Route::kMapped ? source.rebased(pool_->addresses().offset, 0) : source;
    grant.word = word->word;
    grant.stamp = word->stamp;
    grant.keys = wire::remote_keys(*exports);
    if (rule.route == Route::kCudaIpc) mappers_.insert(lease.session);
    if (!exports->empty()) exports_.emplace(lease, std::move(*exports));
    return;
  }
}

std::optional<ExportSet> Exporter::try_rule(const RouteRule& rule, const Layout& source,
                                            wire::Abilities reader) const {
  const Place place = source.device() != kHost                 ? kOnGpu
                      : source.lies_within(pool_->addresses()) ? kInPool
                                                               : kInHost;
  if ((rule.sources & place) == 0 || (rule.needs_ability != nullptr && !(reader.*rule.needs_ability)) ||
      (!rule.takes_short_runs && source.is_fine()) ||
      (rule.route == Route::kAttach && source.size() > attach_limit_)) {
    return std::nullopt;
  }
  if (!rule.needs_export) return ExportSet();
  ExportSet exports = regions_.exports(source, *rule.needs_export, Right::kRead);
  // A reader maps each export by itself, so no segment may span two.
  const auto is_in_one = [&](Range extent) {
    const auto after = std::ranges::upper_bound(exports, extent.offset, {},
                                                [](const auto& one) { return one->addresses.offset; });
    return after[-1]->addresses.contains(extent);
  };
  if (exports.empty() || (rule.route == Route::kCudaIpc && !std::ranges::all_of(source.extents(), is_in_one)))
    return std::nullopt;
  return exports;
}

void Exporter::close(protocol::RemoteRequestId lease) {
  if (const auto word = words_.extract(lease)) board_.revoke(word.mapped());
}

std::vector<std::uint64_t> Exporter::released(protocol::RemoteRequestId lease) {
  const auto held = exports_.extract(lease);
  if (!held) return {};
  ExportSet& exports = held.mapped();
  std::erase_if(exports, [this](const auto& one) { return regions_.contains(*one); });
  std::vector<std::uint64_t> retired;
  for (const auto& one : exports) {
    if (one->kind == Export::Kind::kCudaIpc) retired.push_back(one->id);
  }
  if (!exports.empty()) release_in_background(std::make_shared<ExportSet>(std::move(exports)));
  return retired;
}

void Exporter::end_session(protocol::SessionId session) {
  mappers_.erase(session);
  for (auto at = exports_.lower_bound({session, 0}); at != exports_.end() && at->first.session == session;)
    released(at++->first);
}

}  // namespace towline
