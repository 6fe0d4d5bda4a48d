// Every message of the wire format, which docs/internals/wire-format.md specifies. `fields` lists a message's
// members in wire order. Within a version, a member may only be added at the end, in `extras`, which a frame
// may lack.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "base/error.h"
#include "base/fallbacks.h"
#include "memory/layout.h"
#include "memory/manifest.h"
#include "towline/error.h"
#include "towline/raw.h"
#include "towline/watch.h"
#include "wire/rdma_messages.h"
#include "wire/staging_messages.h"

namespace towline::wire {

constexpr std::uint32_t kMagic = 0x4C574F54;  // "TOWL"
constexpr std::uint16_t kOldestVersion = 2;
constexpr std::uint16_t kNewestVersion = 2;

constexpr std::size_t kMaxKeyBytes = 4096;

constexpr std::uint64_t kMaxInlineBytes = 64 * kKiB;
constexpr std::uint64_t kMaxFetchBytes = 4 * kMiB;

inline std::string socket_name(std::uint64_t incarnation) { return cat("towline-", std::hex, incarnation); }

/// What a data connection is for. A session on one host may have connections of each kind.
enum class Purpose : std::uint8_t {
  kStream,  ///< It carries the bytes, or tells of a ring in host memory that does.
  kRdma,
  kGpu,  ///< The reader maps the source's GPU memory.
};

/// Its `fields`, and those of Goodbye, are the same in every version, so that any two nodes can say why they
/// do not match.
struct Hello {
  std::uint32_t magic = kMagic;
  std::uint16_t oldest_version = kOldestVersion;
  std::uint16_t newest_version = kNewestVersion;
  std::string nonce{};
  /// True on a Unix socket. Being part of the proof, it keeps a relay from posing as a local peer.
  bool local = false;
  /// Asks for a Report, and for neither a session nor a data connection.
  bool inspects = false;
  /// Zero opens a session. Otherwise this is a data connection of the session that was given this ticket.
  std::uint64_t ticket = 0;
  std::uint32_t peer_timeout_ms = 0;
  std::string address{};
  /// True for a data connection on which the dialer is the source.
  bool serves = false;
  /// The connection uses TLS if this or the Challenge says so.
  bool encrypts = false;
  /// A bit for each thing that a node can do beyond its version. None is defined, and unknown ones are
  /// ignored.
  std::uint64_t capabilities = 0;
  /// A data connection replaces those of earlier rounds in its direction.
  std::uint32_t round = 0;
  Purpose purpose = Purpose::kStream;
  auto fields() {
    return std::tie(magic, oldest_version, newest_version, nonce, local, inspects, ticket, peer_timeout_ms,
                    address, serves);
  }
  auto extras() { return std::tie(encrypts, capabilities, round, purpose); }
};

struct Challenge {
  std::uint16_t version = 0;
  std::uint64_t incarnation = 0;
  std::string nonce{};
  bool encrypts = false;
  auto fields() { return std::tie(version, incarnation, nonce, encrypts); }
};

/// The dialer sends its own first.
struct Proof {
  std::string mac{};
  auto fields() { return std::tie(mac); }
};

struct Welcome {
  /// Zero if the node serves no session on this kind of socket.
  std::uint64_t ticket = 0;
  std::uint32_t peer_timeout_ms = 0;
  /// True if the node also listens on the Unix socket `socket_name(incarnation)`.
  bool has_socket = false;
  /// Where the node has mapped its lease board; zero if it lends no pages.
  std::uint64_t board_address = 0;
  std::vector<std::string> ranks{};
  /// A Roster will name them.
  bool ranks_later = false;
  /// As in a Heartbeat.
  std::uint64_t clock = 0;
  /// Empty if the node has RDMA. If it `needs_rdma`, it serves no session without.
  std::string why_no_rdma{};
  bool needs_rdma = false;
  /// As in a Hello.
  std::uint64_t capabilities = 0;
  /// The same for nodes that can be neighbours.
  std::uint64_t host = 0;
  /// The same for nodes under one kernel.
  std::uint64_t machine = 0;
  auto fields() {
    return std::tie(ticket, peer_timeout_ms, has_socket, board_address, ranks, ranks_later, clock,
                    why_no_rdma, needs_rdma, capabilities);
  }
  auto extras() { return std::tie(host, machine); }
};

/// The last message of a connection, and the error for whatever was under way on it.
struct Goodbye {
  Code code = Code::kPeerLost;
  std::string message{};
  Reason reason = Reason::kOther;
  std::string hint{};

  static Goodbye of(const Error& why) { return {why.code(), why.what(), why.reason(), why.hint()}; }
  Error error() const { return {{printable(message), reason, {}, printable(hint)}, code}; }
  auto fields() { return std::tie(code, message); }
  auto extras() { return std::tie(reason, hint); }
};

struct Heartbeat {
  /// Nanoseconds on the sender's monotonic clock.
  std::uint64_t clock = 0;
  auto fields() { return std::tie(clock); }
};

/// What a reader can do beyond reading a data connection.
struct Abilities {
  bool map = false;
  bool attach = false;
  /// It wants the grant to have a checksum.
  bool verify = false;

  auto fields() { return std::tie(map, attach, verify); }
};

/// Bytes inside a message. They are gathered from `source` straight into the frame, and come out as a view of
/// the frame.
struct Payload {
  std::string_view bytes{};
  const Layout* source = nullptr;
};

/// Addresses in the acceptor's exposed memory: `ranges`, those at `indices` of a prepared `list`, or `pages`.
struct Pieces {
  std::vector<Range> ranges{};
  std::uint64_t list = 0;
  std::vector<std::uint32_t> indices{};
  Layout pages{};
  /// It does not travel. Many ranges move into it while they are decoded, which may be without a lock.
  Layout layout{};
  /// If it is set, that is encoded in the place of these, which saves a copy.
  const Pieces* source = nullptr;

  bool empty() const { return ranges.empty() && indices.empty() && pages.size() == 0 && layout.size() == 0; }
  auto fields() { return std::tie(ranges, list, indices, pages); }
};

/// What a Get asks for.
enum class Want : std::uint8_t {
  kItem,
  kManifest,  ///< A final Grant without a payload.
  kStream,    ///< A place among its readers. The answers are Chunks.
  kChunk,     ///< One that was not inline. `push` is the request that has the place.
};

struct Get {
  RequestId request = 0;
  std::string key{};
  bool wait = true;
  Abilities abilities{};
  Selection select{};
  /// If not zero, the push to read, in the place of `key`.
  std::uint64_t push = 0;
  std::vector<Part> only{};
  Want want = Want::kItem;
  std::uint64_t chunk = 0;
  /// How long the reader waits for the key.
  std::uint32_t patience_ms = 0;
  auto fields() { return std::tie(request, key, wait, abilities, select, push); }
  auto extras() { return std::tie(only, want, chunk, patience_ms); }
};

enum class Route : std::uint8_t {
  kInline,   ///< The payload is in the grant.
  kMapped,   ///< The segments are offsets in the source's pool.
  kAttach,   ///< The segments are addresses in the source's process.
  kFetched,  ///< The reader fetches ranges over data connections.
  kCudaIpc,  ///< The segments are addresses in the source's process, some of them on its GPUs.
  kRdma,     ///< The segments are addresses in the source's process, some of them known to its NICs.
};

/// Starts a lease.
struct Grant {
  RequestId request = 0;
  /// Null for a read by address.
  std::shared_ptr<const Manifest> manifest{};
  Route route = Route::kFetched;
  Payload payload{};
  Layout segments{};
  /// For lent pages: the lease holds while this word of the board has this value.
  std::uint32_t word = 0;
  std::uint64_t stamp = 0;
  RemoteKeys keys{};
  /// The bytes at the end of the payload that are not ready yet.
  std::uint64_t unwritten = 0;
  /// Of the payload, as the source has it. Zero if there is none.
  std::uint64_t checksum = 0;
  /// The offer is for whoever may come, so a reader that drops the item can ask again.
  bool is_for_anybody = false;
  /// The lease has ended with this grant, and needs no Release.
  bool is_final = false;
  /// With keys: which parts of the payload lie inside their regions.
  Stretches stretches{};
  /// A neighbour that cannot map the source's GPU may read it over RDMA.
  bool has_nics = false;
  /// The source has the reader take copies on purpose, which is no slow path to warn of.
  bool chooses_staging = false;
  /// It does not travel. An earlier try has met a fault, in memory that may be gone or be a device's.
  bool has_faulted = false;

  auto fields() {
    return std::tie(request, manifest, route, payload, segments, word, stamp, keys, unwritten, checksum,
                    is_for_anybody, is_final);
  }
  auto extras() { return std::tie(stretches.list, has_nics, chooses_staging); }
};

/// A leased item has grown.
struct Ready {
  RequestId request = 0;
  std::uint64_t unwritten = 0;

  auto fields() { return std::tie(request, unwritten); }
};

/// Ends a request from the source's side, before or after its grant.
struct Deny {
  RequestId request = 0;
  Outcome why{};

  auto fields() { return std::tie(request, why); }
};

/// Says why the key of a request that waits is not offered. The request goes on.
struct Absence {
  RequestId request = 0;
  Outcome why{};

  auto fields() { return std::tie(request, why); }
};

/// Ends a request from the reader's side.
struct Release {
  RequestId request = 0;
  /// True if the reader has the whole item, which uses up one of the offer's readers.
  bool consumed = false;
  /// True if its checksum differed, which may be the fault of the source's copy.
  bool corrupt = false;
  auto fields() { return std::tie(request, consumed, corrupt); }
};

constexpr std::uint8_t kNoSlot = 255;

/// On a data connection: asks for a range of a leased payload. An empty one asks only whether the lease
/// holds.
struct Fetch {
  RequestId request = 0;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
  /// The socket may be lent pages, and the answer may be kLent.
  bool takes_lent = false;
  /// The reader has taken all of the last answer that had this number. In a ring, the bytes go there.
  std::uint8_t slot = 0;
  /// One more than the number of the core on which the reader waits for a ring. Zero if that does not matter.
  std::uint32_t core = 0;
  /// If the transfer is about to miss its deadline, the bytes a second at which it would make it. Else zero.
  std::uint64_t needed_pace = 0;
  /// The reader's own copy has met a fault, so the source is to guard its copy against one.
  bool has_faulted = false;
  Range chunk() const { return {offset, length}; }
  auto extras() { return std::tie(has_faulted); }
  auto fields() { return std::tie(request, offset, length, takes_lent, slot, core, needed_pace); }
};

/// The source's side of a data connection is single bytes: these, and the `Answer` that ends each Fetch.
enum class Marker : std::uint8_t {
  kBytes = 4,  ///< The range follows, and then its answer.
  kRing,       ///< It carries a new ring as a file.
  kNoRing,     ///< The source has given up the ring.
  kFrame,      ///< A frame follows, which answers a message other than Fetch.
  kFiles,      ///< It carries the files of the Shared that follows.
};
/// Added to an answer while another reader of that source goes first.
constexpr std::uint8_t kYield = 128;

/// The acceptor's ranks have changed.
struct Roster {
  std::vector<std::string> ranks{};
  auto fields() { return std::tie(ranks); }
};

/// Before a dialer's first push: what the acceptor needs to read from it.
struct Introduce {
  std::uint64_t incarnation = 0;
  std::uint64_t board_address = 0;
  /// If the dialer has chosen TCP: which slow path that is, and why.
  Fallback fallback = Fallback::kNone;
  std::string why_tcp{};
  auto fields() { return std::tie(incarnation, board_address); }
  auto extras() { return std::tie(fallback, why_tcp); }
};

/// Asks the dialer, which need not be reachable, to open a round of data connections on which it is the
/// source.
struct WantConnections {
  std::uint32_t count = 0;
  std::uint32_t round = 0;
  Purpose purpose = Purpose::kStream;
  auto fields() { return std::tie(count, round, purpose); }
};

/// Asks a receiver to make room for an item, and once that is committed, to pull it.
struct Announce {
  RequestId request = 0;
  std::uint64_t push = 0;
  std::string key{};
  std::string group{};
  std::string content{};
  std::shared_ptr<const Manifest> manifest{};
  std::uint32_t timeout_ms = 0;
  bool committed = false;
  auto fields() { return std::tie(request, push, key, group, content, manifest, timeout_ms, committed); }
};

/// A rank that passes a push on.
struct Upstream {
  /// Empty if there is none.
  std::string address{};
  std::uint64_t incarnation = 0;
  /// From its Progress.
  std::uint64_t relay = 0;
  bool is_neighbour = false;
  auto fields() { return std::tie(address, incarnation, relay, is_neighbour); }
};

/// All ranks have room. It comes again when fewer are to read from this one.
struct Commit {
  RequestId request = 0;
  Upstream upstream{};
  std::uint32_t readers = 0;
  auto extras() { return std::tie(upstream, readers); }
  auto fields() { return std::tie(request); }
};

enum class Step : std::uint8_t {
  kWaiting,   ///< There is no room yet.
  kReserved,  ///< There is room.
  kCopied,    ///< Ready, with this sender's bytes.
  kShared,    ///< Ready, with bytes that the receiver had or got from another.
  kFailed,
};

/// How an announcement stands. An error goes with kWaiting and kFailed.
struct Progress {
  RequestId request = 0;
  std::uint64_t push = 0;
  Step step = Step::kWaiting;
  Outcome why{};
  /// Names the announcement for other ranks. Zero if the receiver takes no part in a relay.
  std::uint64_t relay = 0;
  /// The receiver no longer reads from its upstream. The step then says nothing.
  bool bypasses = false;

  auto fields() { return std::tie(request, push, step, why); }
  auto extras() { return std::tie(relay, bypasses); }
};

enum class Verdict : std::uint8_t {
  kDelivered,
  kRetrying,  ///< The sender lets go of the room, and will ask again.
  kFailed,
};

/// Ends an announcement from the sender's side.
struct Settle {
  RequestId request = 0;
  Verdict verdict = Verdict::kDelivered;
  std::string reason{};
  auto fields() { return std::tie(request, verdict, reason); }
};

/// An empty key or group matches all.
struct Cancel {
  RequestId request = 0;
  std::string key{};
  std::string group{};
  auto fields() { return std::tie(request, key, group); }
};

struct Subscribe {
  RequestId request = 0;
  bool on = true;
  auto fields() { return std::tie(request, on); }
};

/// Answers a Cancel with the number cancelled, or a Subscribe once what is ready has been told.
struct Ack {
  RequestId request = 0;
  std::uint64_t count = 0;
  auto fields() { return std::tie(request, count); }
};

/// An event for a subscription. An error goes with a failure.
struct Notice {
  RequestId request = 0;
  Event::Kind kind = Event::Kind::kReady;
  std::string key{};
  std::string group{};
  std::string content{};
  Outcome why{};

  auto fields() { return std::tie(request, kind, key, group, content, why); }
};

/// Gives a list of pieces a number for the rest of the session. Without pieces, the number is forgotten.
struct Prepare {
  std::uint64_t list = 0;
  std::vector<Range> pieces{};

  auto fields() { return std::tie(list, pieces); }
};

/// A Get of the acceptor's exposed memory, by address.
struct Read {
  RequestId request = 0;
  Abilities abilities{};
  Pieces pieces{};
  /// Queued at the acceptor when a Release says that all was read.
  std::vector<Note> notes{};

  auto fields() { return std::tie(request, abilities, pieces, notes); }
};

/// Asks the acceptor to fill pieces of its exposed memory: from `payload`, or by reading the push `request`.
struct Write {
  RequestId request = 0;
  /// As in a Permit.
  std::uint64_t permit = 0;
  Pieces pieces{};
  /// Queued at the acceptor once the last byte has landed.
  std::vector<Note> notes{};
  Payload payload{};

  auto fields() { return std::tie(request, permit, pieces, notes, payload); }
};

/// The session's writes may land until the acceptor's clock shows this.
struct Permit {
  std::uint64_t until = 0;
  auto fields() { return std::tie(until); }
};

/// The writer has given up.
struct Revoke {
  RequestId request = 0;
  auto fields() { return std::tie(request); }
};

/// No further byte of the write will land. All have, unless there is an error; kTimeout invites the writer to
/// repeat it.
struct Written {
  RequestId request = 0;
  Outcome why{};
  /// The bytes were taken from the Write itself.
  bool was_inline = false;
  /// For a write without pieces: the start of the acceptor's oldest region, or zero.
  std::uint64_t oldest_region = 0;

  auto fields() { return std::tie(request, why, was_inline, oldest_region); }
};

/// The source's GPU memory of that region is no longer exported, and its mapping is to be closed.
struct Retire {
  std::uint64_t region = 0;
  auto fields() { return std::tie(region); }
};

/// Answers a Retire, once the mapping is closed.
struct Retired {
  std::uint64_t region = 0;
  auto fields() { return std::tie(region); }
};

/// Moves a session on one host to a queue in shared memory. Each end first sends its half as a file.
struct UseQueue {
  /// True in the sender's last frame on the socket.
  bool from_now_on = false;
  auto fields() { return std::tie(from_now_on); }
};

/// Follows the Welcome for a Hello that `inspects`, and ends the connection.
struct Report {
  /// The node's statistics.
  std::string json{};
  auto fields() { return std::tie(json); }
};

/// A neighbour may read that exposed region by itself, while the lease board shows this epoch.
struct RegionLease {
  Range region{};
  std::uint64_t epoch = 0;

  auto fields() { return std::tie(region, epoch); }
};

/// For the statistics: what the sender has read in that way since it last said so.
struct BytesRead {
  std::uint64_t bytes = 0;

  auto fields() { return std::tie(bytes); }
};

/// From a rank that passes a push on, at short intervals: it is alive.
struct Relaying {
  RequestId request = 0;
  /// It cannot tell that it receives as fast as the sender could send.
  bool may_be_slow = false;

  auto fields() { return std::tie(request, may_be_slow); }
};

struct Chunk {
  /// Null if it is that of the chunk before it in the message.
  std::shared_ptr<const Manifest> manifest{};
  bool is_inline = false;
  Payload payload{};
  /// As in a Grant, if it is inline.
  std::uint64_t checksum = 0;

  auto fields() { return std::tie(manifest, is_inline, payload, checksum); }
};

/// The next chunks of a stream. The first comes unasked and may have none, and each further one answers a
/// Next.
struct Chunks {
  RequestId request = 0;
  std::vector<Chunk> chunks{};
  bool is_last = false;
  std::uint64_t window = 0;

  auto fields() { return std::tie(request, chunks, is_last, window); }
};

/// From a stream's reader.
struct Next {
  RequestId request = 0;
  /// The number of chunks that its caller has had.
  std::uint64_t read = 0;
  bool wants_more = false;

  auto fields() { return std::tie(request, read, wants_more); }
};

/// A message's type number is its position here, from 1.
using Message =
    std::variant<Hello, Challenge, Proof, Welcome, Goodbye, Heartbeat, Get, Grant, Deny, Release, Fetch,
                 Roster, Introduce, WantConnections, Announce, Commit, Progress, Settle, Cancel, Subscribe,
                 Ack, Notice, Read, Write, Permit, Revoke, Written, Retire, UseRdma, Survey, Ports, Join,
                 Joined, Stage, Staged, UseQueue, Report, Ready, Prepare, RegionLease, BytesRead, Share,
                 Shared, Retired, Relaying, Chunks, Next, Absence>;

}  // namespace towline::wire
