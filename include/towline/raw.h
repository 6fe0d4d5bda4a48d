#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "towline/op.h"
#include "towline/options.h"

namespace towline {

/// Piece `i` has `lengths[i]` bytes, at `here[i]` in this process and at `there[i]` in the peer's.
/// A call copies the lists.
struct Pieces {
  std::span<const std::uint64_t> here{};
  std::span<const std::uint64_t> there{};
  std::span<const std::uint64_t> lengths{};
};

/// A short message beside the transfers.
struct Note {
  std::string name{};
  std::string text{};
};

struct RawOptions {
  /// The deadline is this, and a second more for each 10^9 bytes.
  Seconds timeout{30};
  /// The local memory is left alone until the work that is now queued on this stream has finished.
  std::optional<Stream> stream{};
  /// The peer gets it after the last byte, and not at all if the transfer fails before that.
  std::optional<Note> note{};
  /// Unless it is zero, nothing moves if the peer's `Stats::incarnation` is another: the call ends in
  /// kPeerLost.
  std::uint64_t incarnation = 0;
};

enum class Direction : std::uint8_t { kRead, kWrite };

/// Pieces that transfers name by their numbers. A peer is sent the list once.
struct PreparedList;

/// The pieces of a prepared list that one transfer uses, in order. A call copies the indices.
struct Chosen {
  std::shared_ptr<const PreparedList> list;
  std::span<const std::uint32_t> indices;
};

/// The pieces of a read or a write, checked and merged, so that it can be started quickly and again and
/// again.
struct PreparedTransfer;

class Runtime;

/// Reads and writes by address, for programs written against an engine that works so. The target of a write
/// has no operation to end, so this promises less than the rest of a node: docs/reference/guarantees.md says
/// what.
///
/// Both sides of each piece must lie in exposed memory. A call to an address where nobody listens fails at
/// once. Copies of this handle share one node, which they do not keep open, and any thread may use them.
class Raw {
 public:
  /// Opens regions of host or CUDA memory to all peers. They may repeat and overlap. Throws kInvalidArgument,
  /// and opens none, if one is empty or is not memory that this process can read.
  void expose(std::span<const std::uint64_t> addresses, std::span<const std::uint64_t> lengths) const;
  /// Undoes one `expose` of the longest region that starts at `address`, or throws kNotFound. Transfers that
  /// need memory which is no longer exposed fail, and have stopped when it returns.
  void withdraw(std::uint64_t address) const { withdraw_async(address).result(); }
  /// The same, for several at once. They have stopped when the operation has succeeded. A `length` chooses
  /// among the regions that start there.
  [[nodiscard]] Op withdraw_async(std::uint64_t address, std::uint64_t length = 0) const;

  /// The address and the length of each exposed region, in no set order.
  std::vector<std::array<std::uint64_t, 2>> exposed() const;
  /// The index of the first piece that does not lie in exposed memory. An empty one always does.
  std::optional<std::size_t> first_unexposed(std::span<const std::uint64_t> addresses,
                                             std::span<const std::uint64_t> lengths) const;

  Op read(const std::string& peer, const Pieces& pieces, const RawOptions& options = {}) const;
  /// Does a small read from a peer on this host on the calling thread, without waking that peer. False if it
  /// cannot, as for the first read of a region; then call `read`, which also gives any error.
  [[nodiscard]] bool read_directly(const std::string& peer, const Pieces& pieces) const;
  /// Succeeds when the last byte is in the peer's memory. Fails only once the peer has confirmed that it has
  /// stopped, or its permit to write has lapsed, which takes about a second.
  Op write(const std::string& peer, const Pieces& pieces, const RawOptions& options = {}) const;

  /// The addresses may be of this process or of peers. Throws kInvalidArgument past 2,097,152 pieces.
  std::shared_ptr<const PreparedList> prepare(std::span<const std::uint64_t> addresses,
                                              std::span<const std::uint64_t> lengths) const;
  /// Each row stands for `counts[i]` pieces that lie `strides[i]` bytes apart, and so takes as many numbers.
  /// There may be 2^32 in all, as they are worked out only when they are chosen. What lies between the pieces
  /// that a transfer takes from one row must be exposed too.
  std::shared_ptr<const PreparedList> prepare(std::span<const std::uint64_t> addresses,
                                              std::span<const std::uint64_t> lengths,
                                              std::span<const std::uint64_t> strides,
                                              std::span<const std::uint64_t> counts) const;
  /// The same transfers between pieces of prepared lists, whose lengths must agree one by one.
  Op read(const std::string& peer, const Chosen& here, const Chosen& there,
          const RawOptions& options = {}) const;
  Op write(const std::string& peer, const Chosen& here, const Chosen& there,
           const RawOptions& options = {}) const;

  /// These two throw what `read` and `write` would of their pieces, but for memory that is not exposed.
  static std::shared_ptr<const PreparedTransfer> prepare(Direction direction, const Pieces& pieces);
  static std::shared_ptr<const PreparedTransfer> prepare(Direction direction, const Chosen& here,
                                                         const Chosen& there);
  Op start(const std::string& peer, const PreparedTransfer& transfer, const RawOptions& options = {}) const;
  /// As for pieces. It is also false for a write, and for a peer of another incarnation.
  [[nodiscard]] bool read_directly(const std::string& peer, const PreparedTransfer& transfer,
                                   std::uint64_t incarnation) const;
  static std::uint64_t size_of(const PreparedTransfer& transfer);

  /// True if a call to the peer would need no new connection.
  bool is_connected(const std::string& peer) const;
  /// Waits for the peer to answer. Returns the start of its oldest region, or zero.
  std::uint64_t probe(const std::string& peer, Seconds timeout = Seconds{30},
                      const Interrupt& interrupt = {}) const;
  /// Ends when the peer has queued the note.
  Op send_note(const std::string& peer, Note note, Seconds timeout = Seconds{30}) const;
  std::vector<Note> take_notes() const;

 private:
  friend class Node;
  explicit Raw(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}

  std::shared_ptr<Runtime> runtime_;
};

}  // namespace towline
