#include "transport/lender.h"

#include "base/machine.h"
#include "memory/copy.h"

namespace towline {

Source Source::select(const std::vector<Tensor>& tensors, const Selection& selection) const {
  if (selection.empty()) return *this;
  const std::vector<View> views = views_of(tensors, selection);
  auto part = std::make_shared<Manifest>(*manifest);
  for (std::size_t index = 0; index < views.size(); ++index) {
    part->tensors[index].shape = views[index].shape();
  }
  return {std::move(part), std::make_shared<Layout>(Layout::of_views(views))};
}

Lender::Lender(std::shared_ptr<Pool> pool, const Anchors& anchors, std::uint64_t incarnation,
               const Options& options)
    : pool_(std::move(pool)),
      board_(incarnation),
      home_{.anchors = &anchors,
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
  for (auto& [request, cover] : closed.mapped().covers) let_go(std::move(cover));
}

wire::Grant Lender::lend(const protocol::Lend& lend, const Source& source, const Link& link, bool may_inline,
                         LaneServer::Callbacks callbacks) {
  const Layout& layout = *source.layout;
  Loan& loan = loans_[lend.claim] = {layout.size()};
  wire::Grant grant{.request = lend.claim.request,
                    .manifest = *source.manifest,
                    .checksum = source.checksum,
                    .is_for_anybody = lend.is_for_anybody};
  if (layout.size() <= (may_inline && layout.device() == kHost ? wire::kMaxInlineBytes : 0)) {
    grant.route = wire::Route::kInline;
    grant.payload = packed(layout);
    return grant;
  }

  Session& session = sessions_.at(lend.claim.session);
  Opening opening = layout.fits_in_a_grant() ? link.open(layout, lend.abilities) : Opening{};
  if (const auto lease = opening.route != wire::Route::kLane ? board_.post() : std::nullopt) {
    loan.lease = lease;
    if (!opening.cover.empty()) session.covers.emplace(grant.request, std::move(opening.cover));
    grant.route = opening.route;
    grant.segments = std::move(opening.segments);
    grant.word = lease->word;
    grant.stamp = lease->stamp;
    grant.reach = std::move(opening.reach);
  }
  // Whatever the route, so that a reader who finds it closed can turn to a lane.
  session.lanes->lend(lend.claim.request, source.layout, std::move(callbacks));
  return grant;
}

bool Lender::recall(protocol::Claim claim) {
  const auto loan = loans_.extract(claim);
  if (const std::optional<Lease> lease = loan ? loan.mapped().lease : std::nullopt) board_.revoke(*lease);
  const auto session = sessions_.find(claim.session);
  return session == sessions_.end() || session->second.lanes->recall(claim.request);
}

std::vector<std::uint64_t> Lender::released(protocol::Claim claim) {
  auto cover = sessions_.at(claim.session).covers.extract(claim.request);
  return cover ? let_go(std::move(cover.mapped())) : std::vector<std::uint64_t>();
}

std::uint64_t Lender::bytes_of(protocol::Claim claim) const {
  const auto found = loans_.find(claim);
  return found == loans_.end() ? 0 : found->second.bytes;
}

void Lender::report(protocol::SessionId session, PeerStats& peer) const {
  for (auto at = loans_.lower_bound({session, 0}); at != loans_.end() && at->first.session == session; ++at) {
    ++peer.leases;
    peer.bytes_leased += at->second.bytes;
  }
}

std::vector<std::uint64_t> Lender::let_go(Cover cover) const {
  std::erase_if(cover, [this](const auto& anchor) { return home_.anchors->contains(*anchor); });
  std::vector<std::uint64_t> retired;
  for (const auto& anchor : cover) {
    if (!anchor->exported.handle.empty()) retired.push_back(anchor->id);
  }
  if (!cover.empty()) release_in_background(std::make_shared<Cover>(std::move(cover)));
  return retired;
}

}  // namespace towline
