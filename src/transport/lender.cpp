#include "transport/lender.h"

#include "base/machine.h"
#include "memory/copy.h"

namespace towline {

Lender::Lender(std::shared_ptr<Pool> pool, const RegionTable& regions, std::uint64_t incarnation,
               const Options& options)
    : pool_(std::move(pool)),
      board_(incarnation),
      home_{.regions = &regions,
            .pool = pool_->addresses(),
            .lends_pages = !options.isolate && (pool_->file() >= 0 || pool_->device() != kHost) &&
                           board_.memory().file() >= 0,
            .has_spare_cores = options.streams < allowed_cores(),
            .isolate = options.isolate,
            .attach_limit = options.attach_limit} {}

std::vector<int> Lender::files() const {
  if (!home_.lends_pages) return {};
  return pool_->file() >= 0 ? std::vector{board_.memory().file(), pool_->file()}
                            : std::vector{board_.memory().file()};
}

void Lender::open_session(protocol::SessionId session) {
  sessions_.emplace(session, Session{std::make_shared<LaneServer>(home_.isolate)});
}

void Lender::close_session(protocol::SessionId session) {
  const auto closed = sessions_.extract(session);
  if (!closed) return;
  closed.mapped().lanes->stop();
  for (auto& [request, lent] : closed.mapped().exports) let_go(std::move(lent));
}

void Lender::lend(protocol::RemoteRequestId claim, const std::shared_ptr<LeasedMemory>& memory,
                  const Link& link, wire::Abilities reader, wire::Grant& grant) {
  Session& session = sessions_.at(claim.session);
  Opening opening = memory->layout.fits_in_a_grant() ? link.open(memory->layout, reader) : Opening{};
  if (const auto lease = opening.route != wire::Route::kLane ? board_.post() : std::nullopt) {
    words_.emplace(claim, *lease);
    grant.keys = wire::remote_keys(opening.exports);
    if (!opening.exports.empty()) session.exports.emplace(grant.request, std::move(opening.exports));
    grant.route = opening.route;
    grant.segments = std::move(opening.segments);
    grant.word = lease->word;
    grant.stamp = lease->stamp;
  }
  // Whatever the route, so that a reader who finds it closed can turn to a lane.
  session.lanes->lend(claim.request, memory);
}

void Lender::recall(protocol::RemoteRequestId claim) {
  if (const auto word = words_.extract(claim)) board_.revoke(word.mapped());
  if (const auto session = sessions_.find(claim.session); session != sessions_.end())
    session->second.lanes->recall(claim.request);
}

std::vector<std::uint64_t> Lender::released(protocol::RemoteRequestId claim) {
  auto lent = sessions_.at(claim.session).exports.extract(claim.request);
  return lent ? let_go(std::move(lent.mapped())) : std::vector<std::uint64_t>();
}

std::vector<std::uint64_t> Lender::let_go(ExportSet exports) const {
  std::erase_if(exports, [this](const auto& one) { return home_.regions->contains(*one); });
  std::vector<std::uint64_t> retired;
  for (const auto& one : exports) {
    if (one->kind == Export::Kind::kCudaIpc) retired.push_back(one->id);
  }
  if (!exports.empty()) release_in_background(std::make_shared<ExportSet>(std::move(exports)));
  return retired;
}

}  // namespace towline
