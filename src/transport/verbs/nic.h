// All that Towline asks of an RDMA NIC. libibverbs is loaded at run time, so one build serves every machine.
// Only `post` and `poll` never block. Calls throw kUnavailable, with the cause and a hint.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/fd.h"
#include "towline/options.h"
#include "towline/stats.h"
#include "wire/rdma_messages.h"

namespace towline::verbs {

/// What a NIC may do with memory. No key ever lets a peer write.
struct Rights {
  bool lend = false;
  bool fill = false;
};

/// Memory that one NIC knows, until the last copy of `owner` is gone. Only NICs understand the keys.
struct Registration {
  std::uint64_t local_key = 0;
  std::uint64_t remote_key = 0;
  std::shared_ptr<void> owner{};
};

struct Read {
  std::uint64_t to;
  std::uint64_t from;
  std::uint64_t length;
  std::uint64_t to_key;
  std::uint64_t from_key;
};

/// All READs of a chain have finished, or one has failed. A chain may report several failures.
struct Completion {
  std::uint64_t tag = 0;
  Outcome failure{};
};

/// One end of a reliable connection, for one thread at a time. Destroying it may block.
class QueuePair {
 public:
  /// The most READs and bytes of a chain, and the most chains that may be unfinished.
  static constexpr std::size_t kChainReads = 32;
  static constexpr std::uint64_t kChainBytes = 256 * kKiB;
  static constexpr std::size_t kChains = 8;

  virtual ~QueuePair() = default;

  /// What the other end needs for its `connect`.
  virtual const wire::QueueEnd& end() const = 0;
  virtual void connect(const wire::QueueEnd& other) = 0;

  /// Posts one chain with one doorbell. After a failure, only `halt` and `fence` are left.
  virtual void post(std::span<const Read> chain, std::uint64_t tag) = 0;
  /// Makes the NIC give up all that is posted. That is not yet a fence.
  virtual void halt() = 0;
  /// Destroys the pair, after which the NIC writes nothing more for it. False if that failed; try again.
  virtual bool fence() = 0;
};

/// One port of one device. Any thread may use it.
class Nic {
 public:
  enum class Role : std::uint8_t { kReader, kSource };
  /// The most READs that its pairs may have unfinished between them.
  static constexpr std::size_t kMostReads = 8192;
  /// And the bytes, beside one chain for each pair. More would only fill the switches' buffers.
  static constexpr std::uint64_t kMostBytes = 8 * kMiB;

  virtual ~Nic() = default;

  /// Its name and address when it was opened.
  virtual const wire::Port& port() const = 0;
  virtual const NicStats& facts() const = 0;
  unsigned gigabits() const { return facts().gigabits; }
  /// Its PCI device in sysfs.
  virtual std::string location() const = 0;

  /// For GPU memory, `dma_buf` may be the file that stands for it.
  virtual Registration register_memory(Range addresses, Rights rights, const Fd& dma_buf) = 0;
  virtual std::unique_ptr<QueuePair> create_pair(Role role) = 0;
  /// All that its pairs have finished since the last call, in any order.
  virtual std::vector<Completion> poll() = 0;
  /// The same port, which takes the same keys, but whose pairs finish apart from this one's.
  virtual std::unique_ptr<Nic> with_own_queue() const = 0;
};

struct NicEvent {
  enum class Kind : std::uint8_t { kPortUp, kDeviceLost, kTrouble };

  Kind kind;
  /// The name of the port.
  std::string nic;
  std::string text;
};

/// What the devices report by themselves, also of ports that are not in use. It never blocks.
class NicEvents {
 public:
  virtual ~NicEvents() = default;
  /// Readable while there is an event.
  virtual int fd() const = 0;
  virtual std::vector<NicEvent> take() = 0;
};

struct Nics {
  std::vector<std::shared_ptr<Nic>> usable;
  /// Why the others are not.
  std::vector<std::string> problems;
  std::shared_ptr<NicEvents> events{};
};

/// Opens the active ports that `device_name` allows, in the order of their PCI addresses. Throws if there is
/// no library or no device.
Nics open_nics(const Options& options);

}  // namespace towline::verbs
