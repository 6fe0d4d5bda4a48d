#include "transport/lane_reader.h"

#include <deque>

#include "transport/rdma/reader.h"
#include "wire/frame.h"

namespace towline {

void LaneReader::add_lane(Open open) {
  threads_.spawn("towline-fetch", [self = shared_from_this(), open = std::move(open)] {
    const Outcome problem = attempt([&] { self->run(open); });
    if (problem && problem->code() != Code::kCancelled) self->on_broken_(*problem);
  });
  ++started_;
}

void LaneReader::fetch(Errand whole) {
  if (want_) want_(*this);
  want_ = nullptr;
  errands_.add(std::move(whole));
}

void LaneReader::stop() {
  stop_.raise();
  errands_.stop();
}

void LaneReader::run(const Open& open) {
  std::vector<Fd> files;
  const Socket socket = open(stop_, files);
  if (path_) return rdma::run_errands(errands_, *path_, socket, stop_);
  if (socket.is_local() && files.empty()) {
    fail(Code::kUnavailable, "the peer's ring did not arrive; raise the limit on open files");
  }
  const auto carrier = socket.is_local() ? ring_carrier(socket, stop_, SharedMemory::open(files[0]))
                                         : stream_carrier(socket, stop_);
  files.clear();
  run(socket, *carrier);
}

void LaneReader::run(const Socket& socket, Carrier& carrier) {
  for (std::deque<Errand> asked;; asked.pop_front()) {
    std::string fetches;
    while (asked.size() < carrier.window()) {
      std::optional<Errand> errand = errands_.next(carrier.chunk_bytes(), asked.empty());
      if (!errand) break;
      wire::encode(wire::Fetch{errand->request, errand->chunk.offset, errand->chunk.length}, fetches);
      asked.push_back(std::move(*errand));
    }
    socket.send_all(fetches, {stop_});
    const Range chunk = asked.front().chunk;
    Transfer& transfer = *asked.front().transfer;
    if (accept(transfer, carrier.receive(destination_of(transfer), chunk)) && transfer.landed(chunk)) {
      transfer.end(std::nullopt);
    }
  }
}

}  // namespace towline
