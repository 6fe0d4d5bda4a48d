#include "transport/lane.h"

#include <deque>

#include "base/spin.h"
#include "wire/frame.h"

namespace towline {
namespace {

void fetch_chunks(Errands& errands, Carrier& carrier, const BlockingStream& socket, const Signal& stop) {
  std::deque<std::pair<wire::Fetch, Errand>> asked;
  std::size_t count = 0;
  std::string frames;
  const auto ask = [&](Errand errand) {
    wire::Fetch fetch{errand.request, errand.chunk.offset, errand.chunk.length, errand.takes_lent,
                      static_cast<std::uint8_t>(count++ % carrier.window())};
    carrier.annotate(fetch, errand.transfer->destination());
    wire::encode(fetch, frames);
    asked.emplace_back(fetch, std::move(errand));
  };
  while (true) {
    while (asked.size() < carrier.window()) {
      std::optional<Errand> errand = errands.next(carrier.chunk_bytes(), asked.empty());
      if (!errand) break;
      ask(std::move(*errand));
    }
    socket.send_all(frames, {stop});
    frames.clear();
    const auto [fetch, errand] = std::move(asked.front());
    asked.pop_front();
    Spinner::make_way(errand.began);
    Transfer& transfer = *errand.transfer;
    if (!accept(transfer, carrier.receive(destination_of(transfer), fetch))) continue;
    const bool is_confirmation = fetch.length == 0;
    if (!is_confirmation && !transfer.landed(fetch.chunk())) continue;
    if (is_confirmation || !transfer.has_lent_pages()) {
      transfer.end(std::nullopt);
    } else {
      // All chunks have landed. If the lease holds even now, the pages that were lent had not changed.
      ask({.request = fetch.request, .transfer = errand.transfer, .chunk = {0, 0}});
    }
  }
}

}  // namespace

Fetcher fetcher_of(std::shared_ptr<Carrier> carrier, const BlockingStream& socket, const Signal& stop) {
  return [carrier = std::move(carrier), &socket, &stop](Errands& errands) {
    fetch_chunks(errands, *carrier, socket, stop);
  };
}

}  // namespace towline
