#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "memory/copy.h"
#include "memory/scratch.h"
#include "transport/lane.h"

namespace towline {
namespace {

class StreamCarrier final : public Carrier {
 public:
  StreamCarrier(const Socket& socket, const Signal& stop) : socket_(socket), patience_{stop} {}

  std::uint64_t chunk_bytes() const override { return kMiB; }
  std::size_t window() const override { return 4; }

  void send(Guarded source, Range chunk) override {
    const Buffer buffer = buffer_for(source.layout);
    char held = 1;
    while (chunk.length > 0) {
      const Range part{chunk.offset, std::min(buffer.bytes, chunk.length)};
      std::optional<std::size_t> sent;
      if (const Gate::Pass pass{source.gate}; !pass) {
        held = 0;
        std::memset(buffer.memory.get(), 0, part.length);
      } else if (source.layout.needs_packing()) {
        gather(source.layout, part, buffer.memory.get());
      } else {
        list_pieces(source.layout, chunk, pieces_);
        sent = socket_.send_some(pieces_, MSG_MORE);
      }
      if (!sent) socket_.send_all({buffer.memory.get(), part.length}, patience_, MSG_MORE);
      if (sent == 0) socket_.await_writable(patience_);
      chunk = after(chunk, sent.value_or(part.length));
    }
    socket_.send_all({&held, 1}, patience_);
  }

  bool receive(Guarded destination, Range chunk) override {
    const Buffer buffer = buffer_for(destination.layout);
    while (chunk.length > 0) {
      const Range part{chunk.offset, std::min(buffer.bytes, chunk.length)};
      const std::optional<std::size_t> received = receive_in_place(destination, chunk);
      if (received == 0) socket_.await_readable(patience_);
      if (!received) {
        socket_.receive_all({buffer.memory.get(), part.length}, patience_);
        if (const Gate::Pass pass{destination.gate}) scatter(buffer.memory.get(), destination.layout, part);
      }
      chunk = after(chunk, received.value_or(part.length));
    }
    char held = 0;
    socket_.receive_all({&held, 1}, patience_);
    return held == 1;
  }

 private:
  // For packing, for padding and for discarding.
  struct Buffer {
    std::shared_ptr<char> memory;
    std::uint64_t bytes;
  };

  static Range after(Range chunk, std::uint64_t bytes) {
    return {chunk.offset + bytes, chunk.length - bytes};
  }

  // A host's stays in the cache. A GPU's takes a whole chunk, which it copies while the socket's own buffer
  // carries the chunk before.
  Buffer buffer_for(const Layout& layout) const {
    return layout.device() == kHost ? plain_ : Buffer{scratch(layout.device(), chunk_bytes()), chunk_bytes()};
  }

  // Nothing if the bytes have to go through the buffer.
  std::optional<std::size_t> receive_in_place(Guarded destination, Range chunk) {
    if (destination.layout.needs_packing()) return std::nullopt;
    const Gate::Pass pass{destination.gate};
    if (!pass) return std::nullopt;
    list_pieces(destination.layout, chunk, pieces_);
    return socket_.receive_some(pieces_);
  }

  const Socket& socket_;
  Patience patience_;
  std::vector<iovec> pieces_;
  Buffer plain_{scratch(kHost, 128 * kKiB), 128 * kKiB};
};

}  // namespace

std::unique_ptr<Carrier> stream_carrier(const Socket& socket, const Signal& stop) {
  return std::make_unique<StreamCarrier>(socket, stop);
}

}  // namespace towline
