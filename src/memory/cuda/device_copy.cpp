#include "memory/cuda/device_copy.h"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>

#include "base/error.h"
#include "memory/cuda/driver.h"

namespace towline::cuda {
namespace {

// A call to copy costs about 3 microseconds, and a launch with its list about as much as four.
constexpr std::size_t kMostCopies = 4;
constexpr std::uint64_t kLongestCopy = 1024 * kMiB;
// Small enough that a chunk keeps many of the GPU's processors busy.
constexpr std::uint64_t kLongestMove = 32 * kKiB;
// More could not fill the bus any better.
constexpr unsigned kMostMovers = 8;

// The use of one of a GPU's movers, which last as long as the process.
class Borrowed {
 public:
  explicit Borrowed(int device) : driver_(driver()), shed_(shed_of(device)) {
    std::unique_lock lock(shed_.mutex);
    shed_.returned.wait(lock, [this] { return shed_.lent < kMostMovers; });
    ++shed_.lent;
    if (!shed_.idle.empty()) {
      mover_ = std::move(shed_.idle.back());
      shed_.idle.pop_back();
      return;
    }
    lock.unlock();
    if (const Outcome problem = attempt([&] { mover_ = driver_.mover(device); })) {
      give_back();
      throw Error(*problem);
    }
  }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() { give_back(); }

  Mover* operator->() const { return mover_.get(); }

 private:
  struct Shed {
    std::mutex mutex;
    std::condition_variable returned;
    std::vector<std::unique_ptr<Mover>> idle;
    unsigned lent = 0;
  };

  static Shed& shed_of(int device) {
    static auto* const sheds =
        new std::pair<std::mutex, std::map<int, Shed>>;  // Threads may outlive statics.
    const std::lock_guard lock(sheds->first);
    return sheds->second[device];
  }

  void give_back() {
    const std::lock_guard lock(shed_.mutex);
    if (mover_) shed_.idle.push_back(std::move(mover_));
    --shed_.lent;
    shed_.returned.notify_one();
  }

  Driver& driver_;
  Shed& shed_;
  std::unique_ptr<Mover> mover_;
};

// A row as runs of `length`, which is at most its own: itself, or its first run cut up.
Row in_runs_of(std::uint64_t length, const Row& row) {
  return length == row.length
             ? row
             : Row{row.address, length, row.length / length, static_cast<std::int64_t>(length)};
}

Move next_move(Cursor& from, Cursor& to, std::uint64_t most_bytes) {
  const Row source = from.peek_row();
  const Row destination = to.peek_row();
  const std::uint64_t length = std::min({source.length, destination.length, most_bytes});
  const Row read = in_runs_of(length, source);
  const Row written = in_runs_of(length, destination);
  const std::uint64_t count = std::min({read.count, written.count, most_bytes / length});
  from.skip_row(count * length);
  to.skip_row(count * length);
  return {written.address,
          read.address,
          count > 1 ? written.stride : 0,
          count > 1 ? read.stride : 0,
          static_cast<std::uint32_t>(length),
          static_cast<std::uint32_t>(count)};
}

// Empty if it takes too many.
std::vector<Move> as_plain_copies(Cursor from, Cursor to) {
  std::vector<Move> copies;
  while (from.left() > 0) {
    copies.push_back(next_move(from, to, kLongestCopy));
    if (copies.back().count > 1 || copies.size() > kMostCopies) return {};
  }
  return copies;
}

}  // namespace

void copy(int device, Cursor from, Cursor to) {
  std::vector<Move> moves = as_plain_copies(from, to);
  if (!moves.empty()) return Borrowed(device)->copy(moves);
  while (from.left() > 0) {
    moves.push_back(next_move(from, to, kLongestMove));
    if (from.left() > 0 && moves.size() < Mover::kMostMoves) continue;
    Borrowed(device)->launch(moves);
    moves.clear();
  }
}

}  // namespace towline::cuda
