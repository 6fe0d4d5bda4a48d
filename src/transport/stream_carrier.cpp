#include <algorithm>
#include <vector>

#include "memory/copy.h"
#include "transport/lane.h"

namespace towline {
namespace {

class StreamCarrier final : public Carrier {
 public:
  StreamCarrier(const Socket& socket, const Signal& stop) : socket_(socket), patience_{stop} {}

  std::uint64_t chunk_bytes() const override { return kMiB; }
  std::size_t window() const override { return 4; }

  void send(Guarded source, Range chunk) override {
    char held = 1;
    while (chunk.length > 0) {
      std::size_t sent = 0;
      if (const Gate::Pass pass{source.gate}) {
        if (source.layout.is_fine()) {
          const iovec packed = buffer_for(chunk);
          gather(source.layout, {chunk.offset, packed.iov_len}, buffer_.data());
          pieces_ = {packed};
        } else {
          list_pieces(source.layout, chunk, pieces_);
        }
        sent = socket_.send_some(pieces_, MSG_MORE);
      } else {
        held = 0;
        pieces_ = {buffer_for(chunk)};
        std::ranges::fill(buffer_, 0);
        sent = socket_.send_some(pieces_, MSG_MORE);
      }
      if (sent == 0) socket_.await_writable(patience_);
      chunk = {chunk.offset + sent, chunk.length - sent};
    }
    socket_.send_all({&held, 1}, patience_);
  }

  bool receive(Guarded destination, Range chunk) override {
    while (chunk.length > 0) {
      std::size_t received = 0;
      {
        const Gate::Pass pass{destination.gate};
        const bool direct = pass && !destination.layout.is_fine();
        if (direct) {
          list_pieces(destination.layout, chunk, pieces_);
        } else {
          pieces_ = {buffer_for(chunk)};
        }
        received = socket_.receive_some(pieces_);
        if (pass && !direct) scatter(buffer_.data(), destination.layout, {chunk.offset, received});
      }
      if (received == 0) socket_.await_readable(patience_);
      chunk = {chunk.offset + received, chunk.length - received};
    }
    char held = 0;
    socket_.receive_all({&held, 1}, patience_);
    return held == 1;
  }

 private:
  // For packing short runs, for padding and for discarding.
  iovec buffer_for(Range chunk) {
    buffer_.resize(128 * kKiB);
    return {buffer_.data(), std::min<std::uint64_t>(buffer_.size(), chunk.length)};
  }

  const Socket& socket_;
  Patience patience_;
  std::vector<iovec> pieces_;
  std::vector<char> buffer_;
};

}  // namespace

std::unique_ptr<Carrier> stream_carrier(const Socket& socket, const Signal& stop) {
  return std::make_unique<StreamCarrier>(socket, stop);
}

}  // namespace towline
