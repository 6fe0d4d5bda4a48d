#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "memory/cuda/buffer.h"
#include "memory/range_map.h"

namespace towline {

enum class Right : std::uint8_t { kRead, kWrite };

/// What one backend has made so that a device reaches memory by itself. Making it is slow, so that is done
/// once, and without a node's lock. It outlives its region while a transfer uses it, and releasing the last
/// copy may block. A backend derives from it to keep what only it understands.
struct Export {
  /// These numbers travel.
  enum class Kind : std::uint8_t { kVerbs = 1, kCudaIpc = 2, kCudaFiles = 3 };

  Export(Kind its_kind, Range its_addresses, int its_device)
      : kind(its_kind), addresses(its_addresses), device(its_device) {}
  virtual ~Export() = default;

  /// Whether neighbours map the memory, and so have to be told when it is retired.
  bool is_mapped() const { return kind != Kind::kVerbs; }
  bool allows(Right right) const {
    return right == Right::kWrite ? is_writable : is_mapped() || !bytes.empty();
  }

  const Kind kind;
  const Range addresses;
  const int device;
  /// No other export of this process has it.
  const std::uint64_t id = ++last_id;
  /// What the same backend needs in a peer, in order to read the memory.
  std::string bytes;
  /// Whether the backend can write to the memory.
  bool is_writable = false;
  /// For a caller's GPU memory: those that were there before it was made.
  std::shared_ptr<const cuda::Buffers> buffers;
  /// No further grant will have it.
  std::atomic<bool> is_retired = false;

 private:
  static inline std::atomic<std::uint64_t> last_id = 0;
};

/// Both their starts and their ends rise.
using ExportSet = std::vector<std::shared_ptr<const Export>>;
/// The addresses that may be reached through each.
using ExportMap = RangeMap<std::shared_ptr<const Export>>;

}  // namespace towline
