#include "transport/lane_reader.h"

#include "wire/frame.h"

namespace towline {

void LaneReader::add_lane(Open open) {
  threads_.spawn("towline-fetch", [self = shared_from_this(), open = std::move(open)] {
    const Outcome problem = attempt([&] { self->run(open); });
    if (problem && problem->code() != Code::kCancelled) self->on_broken_(*problem);
  });
  ++started_;
}

void LaneReader::fetch(wire::RequestId request, std::shared_ptr<Transfer> transfer) {
  if (want_) want_(*this);
  want_ = nullptr;
  const std::lock_guard lock(mutex_);
  jobs_.push_back({request, std::move(transfer)});
  wanted_.notify_one();
}

void LaneReader::stop() {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  stop_.raise();
  wanted_.notify_all();
}

void LaneReader::run(const Open& open) {
  std::vector<Fd> files;
  const Socket socket = open(stop_, files);
  if (socket.is_local() && files.empty()) {
    fail(Code::kUnavailable, "the peer's ring did not arrive; raise the limit on open files");
  }
  const auto carrier = socket.is_local() ? ring_carrier(socket, stop_, SharedMemory::open(files[0]))
                                         : stream_carrier(socket, stop_);
  files.clear();

  for (std::deque<Job> asked;; asked.pop_front()) {
    socket.send_all(top_up(asked, *carrier), {stop_});
    const Range chunk = asked.front().chunk;
    Transfer& transfer = *asked.front().transfer;
    if (!carrier->receive({transfer.destination(), transfer.gate()}, chunk)) {
      transfer.end(Error(Code::kExpired, "the source ended the lease during the read"));
    } else if (!transfer.gate().is_closed() && transfer.landed(chunk)) {
      transfer.end(std::nullopt);
    }
  }
}

std::string LaneReader::top_up(std::deque<Job>& asked, const Carrier& carrier) {
  std::string fetches;
  std::unique_lock lock(mutex_);
  while (asked.size() < carrier.window()) {
    if (asked.empty()) wanted_.wait(lock, [this] { return stopped_ || !jobs_.empty(); });
    if (stopped_) fail(Code::kCancelled, "the session has ended");
    if (jobs_.empty()) break;
    const Job& job = jobs_.front();
    if (const auto chunk = job.transfer->claim(carrier.chunk_bytes())) {
      asked.push_back({job.request, job.transfer, *chunk});
      wire::encode(wire::Fetch{job.request, chunk->offset, chunk->length}, fetches);
      jobs_.splice(jobs_.end(), jobs_, jobs_.begin());
    } else {
      jobs_.pop_front();
    }
  }
  if (!jobs_.empty()) wanted_.notify_one();
  return fetches;
}

}  // namespace towline
