#include "transport/lender.h"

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

Lender::Lender(std::shared_ptr<SharedMemory> pool, std::uint64_t incarnation, bool isolate)
    : pool_(std::move(pool)),
      board_(incarnation),
      lends_pages_(!isolate && pool_->file() >= 0 && board_.memory().file() >= 0) {}

std::vector<int> Lender::files() const {
  if (!lends_pages_) return {};
  return {board_.memory().file(), pool_->file()};
}

void Lender::open_session(protocol::SessionId session, bool local) {
  sessions_.emplace(session, Session{local, std::make_shared<LaneServer>()});
}

void Lender::close_session(protocol::SessionId session) {
  if (const auto closed = sessions_.extract(session)) closed.mapped().lanes->stop();
}

wire::Grant Lender::lend(const protocol::Lend& lend, const Source& source, bool may_inline,
                         std::function<void()> on_recalled) {
  const Layout& layout = *source.layout;
  wire::Grant grant{.request = lend.claim.request, .manifest = *source.manifest};
  if (layout.size() <= (may_inline ? wire::kMaxInlineBytes : 0)) {
    grant.route = wire::Route::kInline;
    grant.payload = packed(layout);
    return grant;
  }

  const Session& session = sessions_.at(lend.claim.session);
  const bool mapped = lend.abilities.map && layout.lies_within(pool_->addresses());
  // The kernel pins pages run by run, so short runs are better packed by the source.
  const bool attached = lend.abilities.attach && !layout.is_fine();
  const bool lends = lends_pages_ && session.local && layout.listed_positions() <= kMaxPositions;
  if (const auto lease = lends && (mapped || attached) ? board_.post() : std::nullopt) {
    leases_.emplace(lend.claim, *lease);
    grant.route = mapped ? wire::Route::kMapped : wire::Route::kAttach;
    grant.segments = mapped ? layout.rebased(pool_->addresses().offset, 0).segments() : layout.segments();
    grant.word = lease->word;
    grant.stamp = lease->stamp;
  }
  // Whatever the route, so that a reader who finds it closed can turn to a lane.
  session.lanes->lend(lend.claim.request, source.layout, std::move(on_recalled));
  return grant;
}

bool Lender::recall(protocol::Claim claim) {
  if (const auto lease = leases_.extract(claim)) board_.revoke(lease.mapped());
  const auto session = sessions_.find(claim.session);
  return session == sessions_.end() || session->second.lanes->recall(claim.request);
}

}  // namespace towline
