#include "transport/lane_server.h"

#include "base/options.h"
#include "transport/frame_io.h"

namespace towline {

void LaneServer::check_room() const {
  if (lanes_ >= kMaxStreams) fail(Code::kRefused, "a session may have at most ", kMaxStreams, " lanes");
}

void LaneServer::serve(Threads& threads, std::function<Socket(const Signal&)> open,
                       std::shared_ptr<SharedMemory> ring, std::function<void(const Error&)> on_broken) {
  ++lanes_;
  threads.spawn("towline-serve", [self = shared_from_this(), open = std::move(open), ring = std::move(ring),
                                  on_broken = std::move(on_broken)] {
    const Outcome problem = attempt([&] {
      const Socket lane = open(self->stop_);
      self->run(lane, *(ring ? ring_carrier(lane, self->stop_, ring) : stream_carrier(lane, self->stop_)));
    });
    if (problem && problem->code() != Code::kCancelled) on_broken(*problem);
  });
}

void LaneServer::lend(wire::RequestId request, std::shared_ptr<const Layout> source,
                      std::function<void()> on_recalled) {
  const std::lock_guard lock(mutex_);
  loans_[request] = std::make_shared<Loan>(std::move(source), std::move(on_recalled));
}

bool LaneServer::recall(wire::RequestId request) {
  const std::lock_guard lock(mutex_);
  const auto loan = loans_.extract(request);
  return !loan || loan.mapped()->gate.close();
}

void LaneServer::run(const Socket& socket, Carrier& carrier) {
  while (true) {
    const auto fetch = expect<wire::Fetch>(receive_frame(socket, {stop_}));
    if (fetch.length > wire::kMaxFetchBytes) fail(Code::kRefused, "a fetch is too large");
    const Range chunk{fetch.offset, fetch.length};
    const auto loan = find(fetch.request, chunk);
    carrier.send({*loan->source, loan->gate}, chunk);
  }
}

// A fetch of anything that is not lent gets a closed gate, and so no byte of this process.
std::shared_ptr<LaneServer::Loan> LaneServer::find(wire::RequestId request, Range chunk) {
  const std::lock_guard lock(mutex_);
  const auto found = loans_.find(request);
  if (found != loans_.end() && Range{0, found->second->source->size()}.contains(chunk)) return found->second;
  auto nothing = std::make_shared<Loan>(std::make_shared<Layout>(), nullptr);
  nothing->gate.close();
  return nothing;
}

}  // namespace towline
