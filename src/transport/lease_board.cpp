#include "transport/lease_board.h"

#include <atomic>

namespace towline {
namespace {

constexpr std::uint32_t kWords = 65536;

std::uint64_t* words_of(const SharedMemory& board) { return reinterpret_cast<std::uint64_t*>(board.data()); }

}  // namespace

LeaseBoard::LeaseBoard(std::uint64_t incarnation)
    : incarnation_(incarnation),
      memory_(SharedMemory::create("towline-leases", kWords * sizeof(std::uint64_t))) {
  store(0, incarnation);
}

std::optional<LeaseWord> LeaseBoard::post() {
  if (free_.empty() && unused_ < kWords) free_.push_back(unused_++);
  if (free_.empty()) return std::nullopt;
  const LeaseWord lease{free_.back(), ++last_stamp_};
  free_.pop_back();
  store(lease.word, lease.stamp);
  return lease;
}

void LeaseBoard::revoke(LeaseWord lease) {
  store(lease.word, 0);
  free_.push_back(lease.word);
}

// As in a seqlock, the fences order the word against plain accesses of the payload.
void LeaseBoard::store(std::uint32_t word, std::uint64_t value) {
  __atomic_store_n(words_of(*memory_) + word, value, __ATOMIC_SEQ_CST);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

bool still_holds(const SharedMemory& board, LeaseWord lease) {
  if (lease.word >= board.size() / sizeof(std::uint64_t) || lease.stamp == 0) return false;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return __atomic_load_n(words_of(board) + lease.word, __ATOMIC_SEQ_CST) == lease.stamp;
}

}  // namespace towline
