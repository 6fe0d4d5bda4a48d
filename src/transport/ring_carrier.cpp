#include "memory/copy.h"
#include "transport/lane.h"

namespace towline {
namespace {

// Small enough to stay in the cache between the source's write and the reader's read.
constexpr std::uint64_t kSlotBytes = 256 * kKiB;
constexpr std::size_t kSlots = 4;

// The answer to the nth fetch lies in slot n modulo kSlots. The window keeps that slot free, so the ring
// needs no shared counters and the reader needs no right to write.
class RingCarrier final : public Carrier {
 public:
  RingCarrier(const Socket& socket, const Signal& stop, std::shared_ptr<SharedMemory> ring)
      : socket_(socket), patience_{stop}, ring_(std::move(ring)) {
    if (ring_->size() != kSlots * kSlotBytes) fail(Code::kRefused, "the peer's ring has the wrong size");
    ring_->close_file();
  }

  std::uint64_t chunk_bytes() const override { return kSlotBytes; }
  std::size_t window() const override { return kSlots; }

  void send(const Guarded& source, Range chunk) override {
    char* slot = next_slot(chunk);
    const auto answer = static_cast<char>(source.touch([&] { gather(source.layout, chunk, slot); }));
    socket_.send_all({&answer, 1}, patience_);
  }

  wire::Answer receive(const Guarded& destination, Range chunk) override {
    const char* slot = next_slot(chunk);
    char byte = 0;
    socket_.receive_all({&byte, 1}, patience_);
    const auto answer = static_cast<wire::Answer>(byte);
    if (answer == wire::Answer::kHeld) destination.touch([&] { scatter(slot, destination.layout, chunk); });
    return answer;
  }

 private:
  char* next_slot(Range chunk) {
    if (chunk.length > kSlotBytes) fail(Code::kRefused, "a fetch is larger than a slot of the ring");
    return ring_->data() + answers_++ % kSlots * kSlotBytes;
  }

  const Socket& socket_;
  Patience patience_;
  std::shared_ptr<SharedMemory> ring_;
  std::uint64_t answers_ = 0;
};

}  // namespace

std::unique_ptr<Carrier> ring_carrier(const Socket& socket, const Signal& stop,
                                      std::shared_ptr<SharedMemory> ring) {
  return std::make_unique<RingCarrier>(socket, stop, std::move(ring));
}

std::shared_ptr<SharedMemory> create_ring() {
  auto ring = SharedMemory::create("towline-ring", kSlots * kSlotBytes);
  if (ring->file() < 0) {
    fail(Code::kUnavailable, "the peer's kernel cannot seal shared memory; use transport=\"tcp\"");
  }
  return ring;
}

}  // namespace towline
