#include "transport/tcp/stream_carrier.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "base/safeguard.h"
#include "memory/copy.h"
#include "memory/copy_guard.h"
#include "memory/cursor.h"
#include "memory/scratch.h"
#include "transport/tcp/splicer.h"

namespace towline {
namespace {

constexpr std::uint64_t kChunkBytes = kMiB;
constexpr std::size_t kWindow = 4;
constexpr std::uint64_t kBufferBytes = 128 * kKiB;
// For less, a pipe and the confirmation of the lease cost more than the copy that they save.
constexpr std::uint64_t kLendFrom = 2 * kMiB;
constexpr Duration kStageLife = std::chrono::seconds(1);

class StreamCarrier final : public Carrier {
 public:
  StreamCarrier(const BlockingStream& socket, const Signal& stop) : socket_(socket), patience_{stop} {}

  std::uint64_t chunk_bytes() const override { return kChunkBytes; }
  std::size_t window() const override { return kWindow; }

  void send(const Guarded& source, const wire::Fetch& fetch) override {
    const Layout& layout = source.layout;
    const bool lends = fetch.takes_lent && fetch.length > 0 && layout.size() >= kLendFrom &&
                       layout.device() == kHost && !socket_.stream().is_encrypted();
    if (lends && layout.is_fine() && has_stage_for(fetch)) return send_staged(source, fetch);
    const Range rest = lends && !layout.is_fine() ? lend(source, fetch.chunk()) : fetch.chunk();
    finish(source, rest, rest.length < fetch.length ? wire::Answer::kLent : wire::Answer::kHeld);
  }

  void rest() override {
    if (!stage_) return;
    const Outcome silence = attempt([this] { socket_.await_readable({patience_.stop, stage_until_}); });
    if (silence || Clock::now() >= stage_until_) stage_.reset();
  }

  wire::Answer receive(const Guarded& destination, const wire::Fetch& fetch) override {
    Range chunk = fetch.chunk();
    const Buffer buffer = buffer_for(destination.layout);
    while (chunk.length > 0) {
      const Range part{chunk.offset, std::min(buffer.bytes, chunk.length)};
      const auto received = in_place(destination, chunk, [this] { return socket_.receive_some(pieces_); });
      if (received == 0) socket_.await_readable(patience_);
      if (!received) {
        socket_.receive_all({buffer.memory.get(), part.length}, patience_);
        destination.touch(
            [&] { scatter(buffer.memory.get(), destination.layout, part, destination.gate.deadline()); });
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

  // Returns the end of `rest` that could not be lent.
  Range lend(const Guarded& source, Range rest) {
    Splicer splicer;
    for (std::size_t sent = 1; rest.length > 0 && sent > 0; rest = after(rest, sent)) {
      source.touch([&] {
        list_pieces(source.layout, rest, pieces_);
        splicer.load(pieces_);
      });
      sent = splicer.unload(socket_, patience_);
    }
    return rest;
  }

  bool has_stage_for(const wire::Fetch& fetch) {
    if (fetch.slot >= kWindow || fetch.length > kChunkBytes) return false;
    attempt([this] {
      if (!stage_) stage_ = SharedMemory::create("towline-stage", kWindow * kChunkBytes);
      stage_->close_file();
    });
    stage_until_ = Clock::now() + kStageLife;
    return stage_ != nullptr;
  }

  // Packs short runs into a slot, and lends the socket that. The slot stays as it is until the reader names
  // it again, so this needs no confirmation. The kernel keeps lent pages, even if the stage is unmapped.
  void send_staged(const Guarded& source, const wire::Fetch& fetch) {
    iovec slot{stage_->data() + (TOWLINE_WITHOUT(slot_of_packed_bytes) ? 0 : fetch.slot * kChunkBytes),
               fetch.length};
    char* const bytes = static_cast<char*>(slot.iov_base);
    const wire::Answer answer = source.touch([&] { gather(source.layout, fetch.chunk(), bytes); });
    if (answer != wire::Answer::kHeld) std::memset(bytes, 0, fetch.length);
    Splicer splicer;
    splicer.load({&slot, 1});
    const std::size_t lent = splicer.unload(socket_, patience_);
    socket_.send_all({bytes + lent, fetch.length - lent}, patience_, MSG_MORE);
    send_answer(answer);
  }

  // Copies `chunk` out, and ends the answer: with `if_held`, if nothing has gone wrong.
  void finish(const Guarded& source, Range chunk, wire::Answer if_held) {
    const Buffer buffer = buffer_for(source.layout);
    auto answer = source.gate.is_closed() && !TOWLINE_WITHOUT(empty_fetch_check) ? wire::Answer::kLeaseEnded
                                                                                 : wire::Answer::kHeld;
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
    send_answer(answer == wire::Answer::kHeld ? if_held : answer);
  }

  void send_answer(wire::Answer answer) {
    const auto byte = static_cast<char>(answer);
    socket_.send_all({&byte, 1}, patience_);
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
    if (memory.layout.needs_packing() || !memory.gate.admits_the_kernel()) return std::nullopt;
    // OpenSSL would crash on memory that is gone.
    if (socket_.stream().is_encrypted() && copies_are_guarded()) return std::nullopt;
    const Gate::Pass pass{memory.gate};
    if (!pass) return std::nullopt;
    list_pieces(memory.layout, chunk, pieces_);
    try {
      return call();
    } catch (const Error& error) {
      // The call has moved nothing, and the copy through the buffer fails the transfer alone.
      if (error.reason() != Reason::kMemoryGone || TOWLINE_WITHOUT(lane_outlives_memory)) throw;
      return std::nullopt;
    }
  }

  const BlockingStream& socket_;
  Deadline patience_;
  std::vector<iovec> pieces_;
  Buffer plain_{scratch(kHost, kBufferBytes), kBufferBytes};
  /// Held only while short runs are being sent. It is as large as the socket's buffer, which it replaces.
  std::shared_ptr<SharedMemory> stage_;
  Time stage_until_{};
};

}  // namespace

std::unique_ptr<Carrier> stream_carrier(const BlockingStream& socket, const Signal& stop) {
  return std::make_unique<StreamCarrier>(socket, stop);
}

}  // namespace towline
