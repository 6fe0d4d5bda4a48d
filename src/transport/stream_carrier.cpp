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

  void send(const Guarded& source, Range chunk) override {
    const Buffer buffer = buffer_for(source.layout);
    auto answer = wire::Answer::kHeld;
    while (chunk.length > 0) {
      const Range part{chunk.offset, std::min(buffer.bytes, chunk.length)};
      const auto sent = in_place(source, chunk, [this] { return socket_.send_some(pieces_, MSG_MORE); });
      if (sent == 0) socket_.await_writable(patience_);
      if (!sent) {
        if (answer == wire::Answer::kHeld)
          answer = source.touch([&] { gather(source.layout, part, buffer.memory.get()); });
        if (answer != wire::Answer::kHeld) std::memset(buffer.memory.get(), 0, part.length);
        socket_.send_all({buffer.memory.get(), part.length}, patience_, MSG_MORE);
      }
      chunk = after(chunk, sent.value_or(part.length));
    }
    const auto byte = static_cast<char>(answer);
    socket_.send_all({&byte, 1}, patience_);
  }

  wire::Answer receive(const Guarded& destination, Range chunk) override {
    const Buffer buffer = buffer_for(destination.layout);
    while (chunk.length > 0) {
      const Range part{chunk.offset, std::min(buffer.bytes, chunk.length)};
      const auto received = in_place(destination, chunk, [this] { return socket_.receive_some(pieces_); });
      if (received == 0) socket_.await_readable(patience_);
      if (!received) {
        socket_.receive_all({buffer.memory.get(), part.length}, patience_);
        destination.touch([&] { scatter(buffer.memory.get(), destination.layout, part); });
      }
      chunk = after(chunk, received.value_or(part.length));
    }
    char byte = 0;
    socket_.receive_all({&byte, 1}, patience_);
    return static_cast<wire::Answer>(byte);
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
    Buffer buffer = plain_;
    if (layout.device() != kHost)
      attempt([&] { buffer = {scratch(layout.device(), chunk_bytes()), chunk_bytes()}; });
    return buffer;
  }

  // The bytes that `call` has moved with `pieces_`, or nothing if they have to go through the buffer.
  template <class Call>
  std::optional<std::size_t> in_place(const Guarded& memory, Range chunk, const Call& call) {
    if (memory.layout.needs_packing()) return std::nullopt;
    const Gate::Pass pass{memory.gate};
    if (!pass) return std::nullopt;
    list_pieces(memory.layout, chunk, pieces_);
    return call();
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
