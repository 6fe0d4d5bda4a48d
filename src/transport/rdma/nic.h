// All that Towline asks of an RDMA NIC. libibverbs is loaded at run time, so one build serves every machine.
// Calls may block in the kernel, and throw kUnavailable with the cause and the cure.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/fd.h"
#include "memory/layout.h"
#include "towline/options.h"
#include "towline/stats.h"
#include "wire/messages.h"

namespace towline::rdma {

/// What a NIC may do with memory. No key ever lets a peer write.
struct Rights {
  bool lend = false;
  bool fill = false;
};

/// Memory that one NIC knows, until the last copy of `owner` is gone.
struct Key {
  std::uint32_t local = 0;
  std::uint32_t remote = 0;
  std::shared_ptr<void> owner{};
};

struct Read {
  std::uint64_t to;
  std::uint64_t from;
  std::uint32_t length;
  std::uint32_t to_key;
  std::uint32_t from_key;
};

/// One end of a reliable connection, for one thread.
class QueuePair {
 public:
  /// The longest chain, the most chains that may be unfinished, and the longest READ.
  static constexpr std::size_t kChain = 32;
  static constexpr std::size_t kChains = 8;
  static constexpr std::uint32_t kLongestRead = 256 * kKiB;

  virtual ~QueuePair() = default;

  /// What the other end needs for its `connect`.
  virtual const wire::QueueEnd& end() const = 0;
  virtual void connect(const wire::QueueEnd& other) = 0;

  /// Posts one chain with one doorbell. After a throw, as after one from `poll`, only `fence` is left.
  virtual void post(std::span<const Read> chain) = 0;
  /// The number of chains that have finished since the last call. They finish in order.
  virtual std::size_t poll() = 0;
  /// Makes the NIC give up all that is posted. That is not yet a fence.
  virtual void halt() = 0;
  /// Destroys the pair, after which the NIC writes nothing more for it. False if that failed; try again.
  virtual bool fence() = 0;
};

/// One port of one device. Any thread may use it.
class Nic {
 public:
  enum class Role : std::uint8_t { kReader, kSource };

  virtual ~Nic() = default;

  /// Its name and address when it was opened.
  virtual const wire::Port& port() const = 0;
  virtual const NicStats& facts() const = 0;
  unsigned gigabits() const { return facts().gigabits; }
  /// Its PCI device in sysfs.
  virtual std::string location() const = 0;

  virtual Key enrol(Range addresses, Rights access) = 0;
  /// The same for GPU memory that `file` stands for.
  virtual Key enrol(const Fd& file, Range addresses, Rights access) = 0;
  virtual std::unique_ptr<QueuePair> create_pair(Role role) = 0;
};

struct Nics {
  std::vector<std::shared_ptr<Nic>> usable;
  /// Why the others are not.
  std::vector<std::string> problems;
};

/// Opens the active ports that `device_name` allows. Throws if there is no library or no device.
Nics open_nics(const Options& options);

}  // namespace towline::rdma
