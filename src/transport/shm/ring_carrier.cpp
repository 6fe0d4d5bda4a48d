#include "transport/shm/ring_carrier.h"

#include <sched.h>

#include "base/machine.h"
#include "memory/copy.h"

namespace towline {
namespace {

// Small enough to stay in the cache between the source's write and the reader's read.
constexpr std::uint64_t kSlotBytes = 512 * kKiB;
// One to fill, one to empty, and one for the time that a wake-up takes.
constexpr std::size_t kSlots = 3;
// A shorter transfer leaves cores idle. They would draw the reader away, and the source would chase it.
constexpr std::uint64_t kHopFrom = 4 * kSlotBytes;

// Each fetch names a free slot, so the ring needs no shared counters, and the reader no right to write.
class RingCarrier final : public Carrier {
 public:
  RingCarrier(const BlockingStream& socket, const Signal& stop, std::shared_ptr<SharedMemory> ring, Pace pace)
      : socket_(socket), patience_{stop}, ring_(std::move(ring)), pace_(pace) {
    if (ring_->size() != kSlots * kSlotBytes) fail(Code::kRefused, "the peer's ring has the wrong size");
    ring_->close_file();
  }

  std::uint64_t chunk_bytes() const override { return kSlotBytes; }
  std::size_t window() const override { return pace_ == Pace::kInTurns ? 1 : kSlots; }

  void annotate(wire::Fetch& fetch, const Layout& destination) const override {
    if (pace_ == Pace::kInTurns && destination.size() > kHopFrom) {
      fetch.core = static_cast<std::uint32_t>(::sched_getcpu() + 1);
    }
  }

  void send(const Guarded& source, const wire::Fetch& fetch) override {
    if (fetch.core != 0) hop_to(fetch.core - 1);
    char* slot = slot_of(fetch);
    const auto answer = static_cast<char>(source.touch([&] { gather(source.layout, fetch.chunk(), slot); }));
    socket_.send_all({&answer, 1}, patience_);
  }

  wire::Answer receive(const Guarded& destination, const wire::Fetch& fetch) override {
    const char* slot = slot_of(fetch);
    char byte = 0;
    socket_.receive_all({&byte, 1}, patience_);
    const auto answer = static_cast<wire::Answer>(byte);
    if (answer == wire::Answer::kHeld)
      destination.touch(
          [&] { scatter(slot, destination.layout, fetch.chunk(), destination.gate.deadline()); });
    return answer;
  }

 private:
  char* slot_of(const wire::Fetch& fetch) const {
    if (fetch.length > kSlotBytes || fetch.slot >= kSlots)
      fail(Code::kRefused, "a fetch does not fit the ring");
    return ring_->data() + fetch.slot * kSlotBytes;
  }

  const BlockingStream& socket_;
  Deadline patience_;
  std::shared_ptr<SharedMemory> ring_;
  Pace pace_;
};

}  // namespace

std::unique_ptr<Carrier> ring_carrier(const BlockingStream& socket, const Signal& stop,
                                      std::shared_ptr<SharedMemory> ring, Pace pace) {
  return std::make_unique<RingCarrier>(socket, stop, std::move(ring), pace);
}

std::shared_ptr<SharedMemory> create_ring() {
  auto ring = SharedMemory::create("towline-ring", kSlots * kSlotBytes);
  if (ring->file() < 0) {
    fail(Code::kUnavailable, "the peer's kernel cannot seal shared memory; use transport=\"tcp\"");
  }
  return ring;
}

}  // namespace towline
