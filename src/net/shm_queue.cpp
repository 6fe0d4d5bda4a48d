#include "net/shm_queue.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace towline::net {
namespace {

constexpr std::uint64_t kHeaderBytes = 4 * kKiB;
constexpr std::uint64_t kCapacity = ShmQueue::kCapacity;

// The offsets of the header's words, each in a pair of cache lines of its own.
enum class Word : std::uint16_t { kWritten = 0, kTaken = 128, kAttended = 256, kWantsRoom = 384 };

std::uint64_t* place_of(const SharedMemory& memory, Word word) {
  return reinterpret_cast<std::uint64_t*>(memory.data() + static_cast<std::size_t>(word));
}

// Each end stores its own word and then loads the other's, so at least one sees that it has to act.
void publish(const SharedMemory& memory, Word word, std::uint64_t value) {
  __atomic_store_n(place_of(memory, word), value, __ATOMIC_SEQ_CST);
}

std::uint64_t look_at(const SharedMemory& memory, Word word) {
  return __atomic_load_n(place_of(memory, word), __ATOMIC_SEQ_CST);
}

// Calls `work(place, length)` for the one or two stretches of the ring that hold `range` of the stream.
template <class Work>
void for_ring_stretches(const SharedMemory& memory, Range range, const Work& work) {
  const std::uint64_t first = std::min(range.length, kCapacity - range.offset % kCapacity);
  work(memory.data() + kHeaderBytes + range.offset % kCapacity, first);
  if (first < range.length) work(memory.data() + kHeaderBytes, range.length - first);
}

std::uint64_t bytes_between(std::uint64_t written, std::uint64_t taken) {
  if (written - taken > kCapacity) malformed("the peer's queue is damaged");
  return written - taken;
}

}  // namespace

ShmQueue::ShmQueue() : ours_(SharedMemory::create("towline-queue", kHeaderBytes + kCapacity)) {
  if (file() < 0) fail(Code::kUnavailable, "the kernel cannot seal shared memory");
}

void ShmQueue::join(const Fd& peers_file) {
  auto memory = SharedMemory::open(peers_file);
  if (memory->size() != ours_->size()) fail(Code::kUnavailable, "the peer's queue has another size");
  theirs_ = std::move(memory);
}

std::uint64_t ShmQueue::room() {
  return kCapacity - bytes_between(written_, look_at(*theirs_, Word::kTaken));
}

ShmQueue::Moved ShmQueue::send(std::string_view bytes) {
  if (bytes.size() > limit_ - written_) limit_ = written_ + room();
  if (const bool lacks_room = bytes.size() > limit_ - written_; lacks_room != wants_room_) {
    publish(*ours_, Word::kWantsRoom, lacks_room ? 1 : 0);
    wants_room_ = lacks_room;
    limit_ = written_ + room();
  }
  const std::uint64_t length = std::min<std::uint64_t>(bytes.size(), limit_ - written_);
  if (length == 0) return {};
  for_ring_stretches(*ours_, {written_, length},
                     [&](char* place, std::size_t part) { bytes.remove_prefix(bytes.copy(place, part)); });
  publish(*ours_, Word::kWritten, written_ += length);
  return {length, look_at(*theirs_, Word::kAttended) == 0};
}

ShmQueue::Moved ShmQueue::receive(char* bytes) {
  const std::uint64_t length = bytes_between(look_at(*theirs_, Word::kWritten), taken_);
  if (length == 0) return {};
  for_ring_stretches(*theirs_, {taken_, length},
                     [&](const char* place, std::size_t part) { bytes = std::copy_n(place, part, bytes); });
  publish(*ours_, Word::kTaken, taken_ += length);
  return {length, look_at(*theirs_, Word::kWantsRoom) != 0};
}

bool ShmQueue::has_input() const { return look_at(*theirs_, Word::kWritten) != taken_; }

void ShmQueue::set_attended(bool attended) { publish(*ours_, Word::kAttended, attended ? 1 : 0); }

}  // namespace towline::net
