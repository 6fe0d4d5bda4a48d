#include "transport/borrower.h"

namespace towline {

Borrower::~Borrower() {
  shared_->stop.raise();
  shared_->errands.stop();
}

Way Borrower::start(const wire::Grant& grant, std::shared_ptr<Transfer> transfer) {
  Way way = link_.way(grant, transfer);
  transfer->note_route(way.route);
  if (way.job) return way;
  if (want_) want_();
  want_ = nullptr;
  shared_->errands.add({.request = grant.request,
                        .transfer = std::move(transfer),
                        .plan = std::move(way.plan),
                        .takes_lent = !isolate_});
  return way;
}

void Borrower::add_lane(Open open, OnBroken on_unopened) {
  threads_.spawn("towline-fetch", [shared = shared_, reader = link_.lane_reader(), open = std::move(open),
                                   on_broken = on_broken_, on_unopened = std::move(on_unopened)] {
    bool is_open = false;
    const Outcome problem = attempt([&] {
      std::vector<Fd> files;
      const BlockingStream socket = open(shared->stop, files);
      const Fetcher fetch = reader(socket, files, shared->stop);
      files.clear();
      is_open = true;
      fetch(shared->errands);
    });
    if (problem && problem->code() != Code::kCancelled)
      (is_open || !on_unopened ? on_broken : on_unopened)(*problem);
  });
  ++lanes_;
}

}  // namespace towline
