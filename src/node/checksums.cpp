// What `checksum` adds to a read: the source sums its memory before its grant, and the reader its own before
// the status. A repeated push is compared in the same way.
#include "memory/checksum.h"
#include "node/turn.h"

namespace towline {

void Runtime::start_sum(const Layout& layout, const std::shared_ptr<Summing>& summing) {
  const auto sum = std::make_shared<Checksum>();
  summing->transfer = std::make_shared<Transfer>(
      layout, [weak = weak_from_this(), sum, wanted = std::weak_ptr(summing)](const Outcome& outcome) {
        enter(weak, [&](Runtime& self) {
          if (const auto kept = wanted.lock()) kept->then(self, outcome, sum->value());
        });
      });
  const auto add = [sum](const Layout& memory, Range chunk) { sum->add(memory, chunk); };
  copiers_->submit(std::make_shared<CopyJob>(CopyJob{summing->transfer, add}), false);
}

void Runtime::sum_and_grant(const protocol::Lend& lend, Source source) {
  const Layout& layout = *source.layout;
  if (layout.size() <= (layout.device() == kHost ? wire::kMaxInlineBytes : 0)) {
    source.checksum = Checksum::of(layout);
    return grant(lend, source);
  }
  const auto then = [lend, source](Runtime& self, const Outcome& outcome, std::uint64_t checksum) {
    self.summing_.erase(lend.claim);
    if (!self.engine_.is_lent(lend.claim, lend.item)) return self.engine_.recalled(lend.claim);
    const Outcome problem =
        outcome ? make_error(outcome->code(), "at the peer, ", outcome->what())
                : attempt([&] { self.grant(lend, {source.manifest, source.layout, checksum}); });
    if (problem) self.engine_.decline(lend.claim, *problem);
  };
  start_sum(layout, summing_.emplace(lend.claim, std::make_shared<Summing>(Summing{then})).first->second);
}

bool Runtime::stop_sum(protocol::RemoteRequestId claim) {
  const auto found = summing_.find(claim);
  if (found == summing_.end()) return true;
  if (!found->second->stop()) return false;
  summing_.erase(found);
  return true;
}

void Runtime::on_copy_ended(protocol::OpId op, const Outcome& outcome) {
  const auto found = entries_.find(op);
  if (found == entries_.end()) return;
  const Entry& entry = found->second;
  if (outcome || entry.checksum == 0 || !engine_.is_copying(op)) return engine_.pull_ended(op, outcome);
  const auto compare = [op, expected = entry.checksum](Runtime& self, const Outcome& summed,
                                                       std::uint64_t checksum) {
    self.engine_.pull_ended(op, summed ? summed : attempt([&] { Checksum::compare(expected, checksum); }));
  };
  sum_destination(op, compare);
}

void Runtime::perform(protocol::Sum& action) {
  if (!engine_.is_copying(action.op)) return;
  sum_destination(action.op, [op = action.op](Runtime& self, const Outcome& outcome, std::uint64_t checksum) {
    self.engine_.summed(op, outcome, checksum);
  });
}

void Runtime::sum_destination(protocol::OpId op, OnSummed then) {
  Entry& entry = entries_.at(op);
  const Outcome problem = attempt([&] {
    entry.summing = std::make_shared<Summing>(Summing{std::move(then)});
    start_sum(entry.destination, entry.summing);
  });
  if (problem) engine_.cancel(op, *problem);
}

}  // namespace towline
