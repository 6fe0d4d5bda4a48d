#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "protocol/item_table.h"
#include "protocol/peer_table.h"
#include "protocol/trace.h"
#include "towline/op.h"

namespace towline {
class Completion;
class Transfer;

struct PreparedList {
  /// Unique in the process.
  std::uint64_t id;
  std::vector<Range> pieces;
  /// Empty unless each piece is the first of a row. Such a list does not travel.
  std::vector<std::uint64_t> strides{};
  /// For each row, the number after that of its last piece.
  std::vector<std::uint64_t> ends{};
};
}  // namespace towline

namespace towline::protocol {

struct Lease;
using Activity = Span::Activity;

/// The names by which an operation can be cancelled.
struct Tag {
  std::string key{};
  std::string group{};
};

/// Matches the operations that agree with all that is given.
struct Filter {
  std::optional<std::string> key{};
  std::optional<std::string> group{};

  bool matches(const Tag& tag) const { return (!key || *key == tag.key) && (!group || *group == tag.group); }
};

/// What a reader wants of an item.
struct Choice {
  Selection select{};
  std::vector<Part> only{};

  bool is_whole() const { return select.empty() && only.empty(); }
  bool operator==(const Choice&) const = default;
};

/// What an operation is for. From kFill on they are the node's own, and have no caller.
enum class Verb : std::uint8_t {
  kGet,
  kPut,
  kPush,
  kTake,
  kRead,
  kWrite,
  kDescribe,
  kStream,  ///< A stream's writer,
  kAppend,  ///< and one of its writes.
  kFollow,  ///< A stream's reader,
  kNext,    ///< and one of its reads.
  kEmpty,
  kKeep,
  kLookup,
  kProbe,
  kNote,
  kCancel,
  kWatch,
  kWithdraw,
  kFill,      ///< Copies a push into the pool.
  kCompare,   ///< Compares a repeated push with the first.
  kLand,      ///< Copies a peer's write into a region.
  kReturned,  ///< Keeps what a get has received, and its caller never got.
  kRelay,     ///< Offers a push to other ranks while it lands.
  kHop,       ///< Reads a push from such an offer.
  kSample,    ///< Finds out how fast the sender of a push would be.
};

/// The state machine that drives an operation now. A put that copies is staged and then offered, and a take
/// waits and then pulls.
enum class Role : std::uint8_t {
  kStaging,
  kPull,
  kOffer,
  kPush,
  kWrite,
  kCancel,
  kWithdrawal,
  kTake,
  kWatch,
  kReturned,
  kStream,
  kAppend,
  kFollow,
  kNext,
  kNone,
};

enum class Stage : std::uint8_t {
  kConnecting,
  kAsking,
  kRelayed,  ///< A hop copies for it, or it has landed and other ranks still read.
  kAwaitingRoom,
  kCopying,
  kOpen,      ///< An offer grants leases.
  kRetired,   ///< An offer lets its leases finish.
  kRevoked,   ///< A write waits for its target's word, or for its permit to lapse.
  kFencing,   ///< It has its outcome, and waits for the threads that are in its memory.
  kUnfenced,  ///< The same, but the wait has been reported as too long.
  kEnded,
};

/// All that a node holds for one operation, from the call to the final status.
struct Operation {
  /// Of a copy into this node.
  struct Pull {
    Choice choice;
    /// If not zero, the sender's id of the push or the write to read, or this node's id of the stream.
    std::uint64_t push = 0;
    /// Kept while the copy cannot be done at once, with the bytes of an inline payload.
    std::unique_ptr<wire::Grant> grant;
    std::string payload;
    /// The item as its source has it, and where its payload lands.
    std::shared_ptr<const Manifest> manifest;
    Layout destination;
    /// What the destination must add up to, or zero.
    std::uint64_t checksum = 0;
    /// If it is set, an item that has this checksum is not summed for a comparison.
    std::uint64_t earlier_checksum = 0;
    bool wants_sum = false;
    bool is_verified = false;
    bool is_into_out = false;
    /// The executor has been asked for a copy or a sum, and has not reported its end.
    bool is_moving = false;
    /// The source has ended the lease by itself.
    bool is_released = false;
    bool is_for_anybody = false;
    Transport transport = Transport::kAuto;
    std::uint64_t incarnation = 0;
    /// For a push: whom it reads from, and into the `out` of which delivery's take.
    Id sender = 0;
    Id delivery = 0;
    /// The group of the delivery that a take has got.
    std::string group;
    /// For a push that is passed on: its relay, the hop that copies for it, and the offer that it waits for.
    Id relay = 0;
    OpId hop = 0;
    OpId offer = 0;
    bool has_landed = false;
    /// What the source has said of a key that it does not offer.
    Outcome why_absent;
  };

  /// Of an item that peers read.
  struct Offer {
    static constexpr std::size_t kMostNotedReaders = 65536;

    std::uint64_t readers = 1;
    Duration ttl{};
    bool retries = true;
    bool is_for_anybody = false;
    /// The caller's source has been copied into the pool.
    bool is_staged = false;
    /// A later put of its key has been offered first.
    bool is_overtaken = false;
    List<Lease> leases;
    std::size_t lease_count = 0;
    /// Leases that have ended, and whose memory a thread may still be reading.
    std::size_t revocations = 0;
    /// The nodes that have read all of it, each with its place in the order in which they did.
    std::map<std::string, std::size_t> read_by;

    std::vector<std::string> readers_so_far() const {
      std::vector<std::string> addresses(read_by.size());
      for (const auto& [reader, place] : read_by) addresses[place] = reader;
      return addresses;
    }
    void note_reader(const std::string& reader) {
      if (read_by.size() < kMostNotedReaders) read_by.try_emplace(reader, read_by.size());
    }
  };

  /// Of a read or a write by address.
  struct Remote {
    wire::Pieces pieces;
    std::shared_ptr<const PreparedList> list;
    std::vector<Note> notes;
    /// That of the peer, or zero for any.
    std::uint64_t incarnation = 0;
  };

  /// What only a push, a cancel, a watch or an end of a stream has.
  struct Details {
    virtual ~Details() = default;
  };

  explicit Operation(Verb its_verb) : verb(its_verb) {}

  Verb verb;
  Role role = Role::kNone;
  Stage stage = Stage::kConnecting;
  OpId id = 0;
  /// Rises from one operation to the next.
  std::uint64_t turn = 0;
  Tag tag;
  /// The peer of a get, a read or a write.
  std::string address;
  std::string content;
  /// Zero waits neither for a peer to start, nor for a key, nor for room.
  Duration timeout{};
  Time began{};
  Timer timer;
  PeerUse use;
  SessionId session = 0;
  Outcome outcome;
  /// An operation has its status only after those that it has adopted.
  OpId parent = 0;
  std::size_t children = 0;

  /// What it offers or fills, and what it copies from within this node. It holds both.
  Item* item = nullptr;
  Item* source = nullptr;
  /// Work on a GPU's stream must end before the caller's memory is touched.
  bool awaits_streams = false;

  Pull pull;
  Offer offer;
  Remote remote;
  std::unique_ptr<Details> details;
  /// Null unless its caller wants a span.
  std::unique_ptr<Trace> trace;

  towline::Item result;
  std::vector<RankResult> ranks;
  /// The number that were cancelled at other nodes, the address that a probe has found, the items that a
  /// lookup has found, those that a withdrawal waits for, or the number of the chunk that is read.
  std::uint64_t number = 0;

  // The executor's.
  std::shared_ptr<Completion> completion;
  std::shared_ptr<Transfer> transfer;
  std::shared_ptr<Transfer> summing;
  std::shared_ptr<void> stream_wait;
  /// Set once it has ended, if its result lies there.
  std::shared_ptr<Pool> pool;
  std::unique_ptr<Operation> next_in_queue;

  List<Operation>::Link by_key{this};
  List<Operation>::Link by_group{this};
  /// Among the takes of its key, the items returned under its key, the puts of its key that are being copied,
  /// the reads or writes of its stream, or the watches of this node.
  List<Operation>::Link in_line{this};

  void enter(Activity activity, Time now) const {
    if (trace) trace->enter(activity, now);
  }
  void adopt(Operation& child) {
    child.parent = id;
    ++children;
  }
  /// Whether its caller is given an item that is used up at its source.
  bool receives() const { return verb == Verb::kGet || verb == Verb::kTake || verb == Verb::kNext; }
  bool sends() const { return verb == Verb::kPut || verb == Verb::kPush || verb == Verb::kAppend; }
  bool waits() const { return timeout != Duration::zero(); }
  Time deadline() const { return began + timeout; }
  bool is_ending() const { return stage >= Stage::kFencing; }
  bool is_staging() const { return role == Role::kStaging; }
};

}  // namespace towline::protocol
