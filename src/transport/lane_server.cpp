#include "transport/lane_server.h"

#include "base/options.h"
#include "base/overloaded.h"
#include "base/safeguard.h"
#include "transport/blocking_stream.h"

namespace towline {

void LaneServer::check_room(unsigned spare) const {
  if (lanes_ >= kMaxStreams + spare)
    fail(Code::kRefused, "a session may have at most ", kMaxStreams, " lanes");
}

void LaneServer::serve(Threads& threads, std::function<BlockingStream(const Signal&)> open, LaneSource source,
                       std::function<void(const Error&)> on_broken) {
  threads.spawn("towline-serve", [self = shared_from_this(), open = std::move(open),
                                  source = std::move(source), on_broken = std::move(on_broken)]() mutable {
    const Outcome problem = attempt([&] { self->run(open(self->stop_), source); });
    source = {};
    if (problem && problem->code() != Code::kCancelled) on_broken(*problem);
  });
  ++lanes_;
}

void LaneServer::lend(wire::RequestId request, std::shared_ptr<LeasedMemory> memory) {
  const std::lock_guard lock(mutex_);
  loans_[request] = std::make_shared<Loan>(std::move(memory));
}

void LaneServer::recall(wire::RequestId request) {
  const std::lock_guard lock(mutex_);
  loans_.erase(request);
}

void LaneServer::run(const BlockingStream& socket, const LaneSource& source) {
  const std::unique_ptr<Carrier> carrier = source.carrier(socket, stop_);
  const Overloaded handlers{
      [&](wire::Fetch fetch) {
        if (fetch.length > wire::kMaxFetchBytes) fail(Code::kRefused, "a fetch is too large");
        if (isolate_) {
          fetch.takes_lent = false;
          fetch.core = 0;
        }
        carrier->send(*find(fetch.request, fetch.chunk()), fetch);
      },
      [](const wire::Goodbye& goodbye) { throw goodbye.error(); },
      [&](const auto& question) {
        if (!source.answer) fail(Code::kRefused, "a message came out of turn");
        const auto loans = [this](wire::RequestId request, Range chunk) { return find(request, chunk); };
        socket.send_all(wire::encode(source.answer(question, loans)), {stop_});
      },
  };
  for (FrameStream frames(socket, stop_);;) {
    std::visit(handlers, wire::decode(frames.next()));
    if (frames.is_drained()) carrier->rest();
  }
}

// A fetch of anything that is not lent gets a closed gate, and so no byte of this process.
std::shared_ptr<const Guarded> LaneServer::find(wire::RequestId request, Range chunk) {
  const std::lock_guard lock(mutex_);
  const auto found = loans_.find(request);
  if (found != loans_.end() &&
      (Range{0, found->second->memory->ready}.contains(chunk) || TOWLINE_WITHOUT(fetch_bounds_check)))
    return {found->second, &found->second->guarded};
  const auto nothing = std::make_shared<Loan>(std::make_shared<LeasedMemory>(Layout(), nullptr, nullptr));
  nothing->memory->gate.close();
  return {nothing, &nothing->guarded};
}

}  // namespace towline
