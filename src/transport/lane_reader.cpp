#include "transport/lane_reader.h"

#include <deque>

#include "transport/frame_io.h"
#include "transport/rdma/reader.h"
#include "wire/frame.h"

namespace towline {

void LaneReader::add_lane(Open open, OnBroken on_unopened) {
  threads_.spawn("towline-fetch", [this, self = shared_from_this(), open = std::move(open),
                                   on_unopened = std::move(on_unopened)] {
    bool is_open = false;
    const Outcome problem = attempt([&] {
      std::vector<Fd> files;
      const Socket socket = open(stop_, files);
      const auto carrier = path_ ? nullptr : carrier_for(socket, std::exchange(files, {}));
      is_open = true;
      carrier ? run(socket, *carrier) : rdma::run_errands(errands_, *path_, socket, stop_);
    });
    if (problem && problem->code() != Code::kCancelled)
      (is_open || !on_unopened ? on_broken_ : on_unopened)(*problem);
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

std::unique_ptr<Carrier> LaneReader::carrier_for(const Socket& socket, const std::vector<Fd>& files) const {
  if (!socket.is_local()) return stream_carrier(socket, stop_);
  if (files.empty()) fail(Code::kRefused, "the peer sent no ring");
  try {
    return ring_carrier(socket, stop_, SharedMemory::open(files[0]));
  } catch (const Error& error) {
    // If the source opened this lane, it takes it for open.
    turn_away(socket, error);
    throw;
  }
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
