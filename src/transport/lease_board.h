// A reader that copies from the source's own pages cannot be stopped by the source. So the source keeps one
// shared word for each such lease, and clears it before it reuses the pages. A reader that finds the word
// unchanged after its last byte has the bytes that were offered.
//
// Word 0 is the source's incarnation, by which a reader recognises the process. Word 1 is the epoch of its
// exposed regions.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/error.h"
#include "memory/shared_memory.h"

namespace towline {

constexpr std::uint32_t kEpochWord = 1;

struct LeaseWord {
  std::uint32_t word = 0;
  std::uint64_t stamp = 0;
};

/// The source's side. Not thread-safe.
class LeaseBoard {
 public:
  explicit LeaseBoard(std::uint64_t incarnation);

  /// Nothing if all words are taken.
  std::optional<LeaseWord> post();
  void revoke(LeaseWord lease);
  void set_epoch(std::uint64_t epoch) { store(kEpochWord, epoch); }
  const SharedMemory& memory() const { return *memory_; }
  std::shared_ptr<const SharedMemory> shared() const { return memory_; }
  std::uint64_t incarnation() const { return incarnation_; }

 private:
  void store(std::uint32_t word, std::uint64_t value);

  std::uint64_t incarnation_;
  std::shared_ptr<SharedMemory> memory_;
  std::vector<std::uint32_t> free_;
  std::uint32_t unused_ = kEpochWord + 1;
  std::uint64_t last_stamp_ = 0;
};

/// The reader's side: whether the lease has held through all reads so far.
bool still_holds(const SharedMemory& board, LeaseWord lease);

inline Error lease_ended() {
  return make_error(Code::kExpired, Reason::kLeaseEnded, "the source ended the lease during the read");
}

}  // namespace towline
