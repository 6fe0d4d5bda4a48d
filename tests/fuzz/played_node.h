// A node's executor whose peers send any frames, while its own callers do ordinary things. This plays the
// network and the threads, and checks all that those are asked to do.
#pragma once

#include <list>
#include <set>

#include "../cpp/recording_executor.h"
#include "layouts.h"
#include "memory/copy.h"

namespace towline::fuzz {

/// A script is a row of these, each with one byte for its arguments. kFrame is then followed by a byte of
/// length, and a frame without its own.
enum class Move : std::uint8_t {
  kFrame,
  kPut,
  kGet,
  kPush,
  kTake,
  kWatch,
  kCancel,
  kCancelAt,
  kRead,
  kWrite,
  kAnswerDial,
  kEndCopy,
  kHangUp,
  kWait,
  kLookUp,
  kGrow,
  kCount
};

/// So that small numbers mean something, scripts name the node's operations by their order, from 1, and its
/// exposed memory by offsets.
class PlayedNode {
 public:
  static constexpr std::uint64_t kPool = 4096;
  static constexpr std::uint64_t kItemBytes = 100;
  static constexpr Range kWritable{64, 64};
  static constexpr Range kReadOnly{128, 64};
  /// Of the places for sessions, the first two are for peers that push. The others are for those it dials.
  static constexpr std::uint8_t kDialled = 2;

  /// How far a script has got.
  struct Reached {
    /// The types of the messages that the node has sent, as indices of `wire::Message`.
    std::set<std::size_t> sent;
    std::size_t successes = 0;
    std::size_t resumed_copies = 0;
    std::size_t notes = 0;
  };

  /// The bits of `traits` make it a store, let payloads travel inline, and have it ask for checksums.
  explicit PlayedNode(std::uint8_t traits) {
    static const auto kSharedPool = std::make_shared<Pool>(Options{.pool = kPool});
    node_ = std::make_shared<RecordingExecutor>(
        Options{.pool = kPool, .checksum = bit(traits, 2), .store = bit(traits, 0)}, kSharedPool);
    pool_ = kSharedPool->addresses();
    if (!bit(traits, 1)) node_->turn([](protocol::Engine& engine) { engine.state().small_bytes = 0; });
    node_->expose(real(kWritable), true);
    node_->expose(real(kReadOnly), false);
  }

  void play(Input& script) {
    const auto move = static_cast<Move>(script.number() % static_cast<int>(Move::kCount));
    const std::uint8_t choice = script.number();
    if (move == Move::kFrame) {
      receive(choice % sessions_.size(), script.take(script.number()));
    } else {
      make(move, choice);
    }
    settle();
  }

  /// With silent peers all ends by itself, and then nothing is left.
  Reached run_out() {
    for (int round = 0; round < 4; ++round) wait(std::chrono::hours(1), false);
    require(unfinished_.empty(), "every operation ends");
    const Stats stats = node_->stats();
    require(stats.pool_bytes_used == 0 && stats.pool_waiters == 0, "the pool's memory returns");
    require(stats.sessions + stats.leases + stats.waiting_readers + stats.deliveries == 0 && node_->is_idle(),
            "nothing of a dead peer stays");
    node_->turn([](protocol::Engine& engine) { engine.abort(); });
    settle();
    const protocol::State& state = node_->state();
    require(state.ops.size() + state.leases.all.size() == 0, "no record outlasts the node");
    for (const auto kind : {Kind::kTensors, Kind::kPooled, Kind::kExposed})
      require(state.items.all(kind).empty(), "every operation lets go of its memory");
    reached_.notes = state.notes.size();
    return reached_;
  }

 private:
  using Kind = protocol::Item::Kind;
  using Verb = protocol::Verb;

  /// A thread that writes for an operation.
  struct Copy {
    protocol::OpId op;
    std::shared_ptr<Transfer> transfer;
    std::unique_ptr<Gate::Pass> pass;
  };

  static bool bit(std::uint8_t bits, unsigned which) { return ((bits >> which) & 1U) != 0; }

  Range real(Range offsets) const {
    return {reinterpret_cast<std::uint64_t>(memory_.data()) + offsets.offset, offsets.length};
  }

  protocol::OpId real(std::uint64_t order) const { return order - 1 < ids_.size() ? ids_[order - 1] : order; }

  void translate(wire::Message& message) const {
    const auto move_ranges = [this](std::vector<Range>& ranges) {
      for (Range& range : ranges) range = real(range);
    };
    const auto translate_one = [&]<class Body>(Body& body) {
      if constexpr (std::is_same_v<Body, wire::Get> || std::is_same_v<Body, wire::Progress>) {
        body.push = real(body.push);
      } else if constexpr (std::is_same_v<Body, wire::Prepare>) {
        move_ranges(body.pieces);
      } else if constexpr (std::is_same_v<Body, wire::Read> || std::is_same_v<Body, wire::Write>) {
        move_ranges(body.pieces.ranges);
      } else if constexpr (kIsOneOf<Body, wire::Grant, wire::Ready, wire::Deny, wire::Ack, wire::Notice,
                                    wire::Written>) {
        body.request = real(body.request);
      }
    };
    std::visit(translate_one, message);
  }

  void receive(std::size_t place, std::string_view body) {
    const std::string frame = "size" + std::string(body);
    wire::Message message;
    // The real network would hang up. Going on lets a script survive damage to one of its frames.
    if (!accepts(Code::kRefused, [&] { message = wire::decode(frame); })) return;
    translate(message);
    may_echo_ = may_echo_ || body.find(kInternal) != std::string_view::npos;
    if (place < kDialled && !node_->is_open(sessions_[place]))
      node_->accept(sessions_[place] = ++last_session_, kPatience, "pusher:1");
    node_->turn([&](protocol::Engine& engine) {
      engine.heard(sessions_[place]);
      engine.received(sessions_[place], std::move(message));
    });
  }

  Tensor buffer() {
    Tensor tensor = new_tensor(kItemBytes);
    buffers_.emplace_back(Range{reinterpret_cast<std::uint64_t>(tensor.data), kItemBytes}, tensor.owner);
    return tensor;
  }

  void start(Call call) { ids_.push_back(id_of(unfinished_.emplace_back(node_->start(std::move(call))))); }

  void transfer(Verb verb, const std::string& peer, bool is_prepared) {
    const Range piece = real(kWritable);
    const RawOptions options{.timeout = kPatience, .note = Note{"name", "text"}};
    if (!is_prepared) {
      return start(
          calls::transfer(verb, peer, {{&piece.offset, 1}, {&piece.offset, 1}, {&piece.length, 1}}, options));
    }
    const std::uint32_t index = 0;
    const Chosen chosen{std::make_shared<PreparedList>(PreparedList{1, {piece}}), {&index, 1}};
    start(calls::transfer(verb, peer, chosen, chosen, options));
  }

  void make(Move move, std::uint8_t choice) {
    const std::string key = bit(choice, 0) ? "b" : "a";
    const std::string peer = bit(choice, 1) ? "b:1" : "a:1";
    const std::string content = bit(choice, 2) ? "c" : "";
    const Seconds timeout = bit(choice, 3) ? Duration::zero() : kPatience;
    const bool other_way = bit(choice, 4);
    const auto out = [&] { return other_way ? std::optional(std::vector{buffer()}) : std::nullopt; };
    const std::vector peers{peer};
    switch (move) {
      case Move::kPut: {
        PutOptions options{bit(choice, 1) ? 2 : 1, kPatience, other_way, timeout, content};
        if (bit(choice, 5) && !options.copy) options.ready = 10;
        return start(calls::put(key, {{buffer()}}, options));
      }
      case Move::kGrow:
        for (const protocol::OpId op : ids_) node_->grow(op, choice);
        return;
      case Move::kGet:
        return start(
            calls::get(peer, key, {.timeout = timeout, .out = out(), .content = other_way ? "" : content}));
      case Move::kPush:
        return start(calls::push({peer, "a:1"}, key, {{buffer()}}, {content, other_way, timeout}));
      case Move::kTake:
        return start(calls::take(key, {timeout, out(), content}));
      case Move::kWatch:
        return start(calls::watch(bit(choice, 0) ? &peers : nullptr, [](const Event& /*event*/) {}));
      case Move::kCancel:
        for (const Op& op : unfinished_) {
          if (id_of(op) == real(choice)) op.cancel_async();
        }
        return;
      case Move::kCancelAt:
        return start(calls::cancel_at(peers, {key}, timeout));
      case Move::kRead:
        return transfer(Verb::kRead, peer, other_way);
      case Move::kWrite:
        return transfer(Verb::kWrite, peer, other_way);
      case Move::kAnswerDial:
        return answer_dial(kDialled + (bit(choice, 0) ? 1 : 0), bit(choice, 1), bit(choice, 2));
      case Move::kEndCopy:
        return copy_what_is_ready(bit(choice, 0));
      case Move::kHangUp:
        return node_->lose(sessions_[choice % sessions_.size()], Error(Code::kPeerLost, "it hung up"));
      case Move::kWait:
        return wait(std::chrono::milliseconds(8 * choice * choice), bit(choice, 0));
      default:
        return start(calls::lookup("c"));
    }
  }

  void answer_dial(std::size_t place, bool fails, bool lasting) {
    if (dials_.empty()) return;
    const std::string address = std::move(dials_.extract(dials_.begin()).value());
    node_->turn([&](protocol::Engine& engine) {
      if (fails) return engine.dial_failed(address, Error(Code::kPeerLost, "nobody listens"), lasting);
      sessions_[place] = ++last_session_;
      engine.opened(address, {.session = last_session_, .incarnation = place, .ranks_later = lasting},
                    kPatience);
    });
  }

  void copy_what_is_ready(bool fails) {
    if (copies_.empty()) return;
    Transfer& transfer = *copies_.front().transfer;
    if (fails) return transfer.end(Error(Code::kExpired, "the lease ended"));
    const std::optional<Range> chunk = transfer.claim(kPool);
    if (!chunk) return;
    scatter(std::string(chunk->length, 'x').data(), transfer.destination(), *chunk);
    if (transfer.landed(*chunk)) transfer.end(std::nullopt);
  }

  void wait(Duration span, bool peers_talk) {
    node_->jump(span, peers_talk ? std::vector(sessions_.begin(), sessions_.end())
                                 : std::vector<protocol::SessionId>());
    settle();
    require(node_->next_deadline() >= node_->time, "a tick does all that is due");
  }

  bool lies_in_open_memory(const Layout& layout, Range exposed) const {
    return layout.lies_within(pool_) || layout.lies_within(real(exposed)) ||
           std::ranges::any_of(buffers_, [&](const auto& one) {
             return !one.second.expired() && layout.lies_within(one.first);
           });
  }

  void check_sent(const RecordingExecutor::Frame& frame) {
    require(may_echo_ || frame.bytes.find(kInternal) == std::string::npos,
            "no frame makes the engine stumble");
    wire::Message message;
    require(accepts(Code::kRefused, [&] { message = frame.message(); }), "a node can read what a node sends");
    reached_.sent.insert(message.index());
    const auto* get = std::get_if<wire::Get>(&message);
    if (get != nullptr && std::ranges::count(ids_, get->request) == 0) ids_.push_back(get->request);
  }

  void start_copy(const RecordingExecutor::Fetch& fetch) {
    if (const auto known = std::ranges::find(copies_, fetch.request, &Copy::op); known != copies_.end()) {
      require(known->transfer == fetch.transfer, "an operation copies once");
      ++reached_.resumed_copies;
      return;
    }
    const Layout& destination = fetch.transfer->destination();
    for (const Copy& other : copies_) {
      require(!destination.lies_within(pool_) || !other.transfer->destination().lies_within(pool_),
              "the pool's one slot is filled by one copy");
    }
    copies_.push_back({fetch.request, fetch.transfer, std::make_unique<Gate::Pass>(fetch.transfer->gate())});
  }

  // Lets the first thread leave that has been stopped. False if there is none.
  bool end_a_copy() {
    for (auto copy = copies_.begin(); copy != copies_.end(); ++copy) {
      if (*copy->pass) {
        require(node_->state().ops.find(copy->op) != nullptr, "a final status follows the last byte");
        require(lies_in_open_memory(copy->transfer->destination(), kWritable),
                "a copy lands only in memory that is open to it");
      }
      if (!copy->transfer->gate().is_closed()) continue;
      copies_.erase(copy);
      return true;
    }
    return false;
  }

  // Drops the results of the operations that have ended. False if there are none.
  bool collect_results() {
    return 0 < unfinished_.remove_if([this](const Op& op) {
      if (!op.done()) return false;
      const Outcome outcome = outcome_of(op);
      require(may_echo_ || !outcome || std::string_view(outcome->what()).find(kInternal) == std::string::npos,
              "no frame makes an operation stumble");
      reached_.successes += outcome ? 0 : 1;
      return true;
    });
  }

  void settle() {
    do {
      node_->run_jobs();
      for (const std::string& address : std::exchange(node_->dials, {}))
        require(dials_.insert(address).second, "one dial at a time");
      for (const RecordingExecutor::Frame& frame : std::exchange(node_->frames, {})) check_sent(frame);
      for (const RecordingExecutor::Fetch& fetch : std::exchange(node_->fetches, {})) start_copy(fetch);
    } while (end_a_copy() || collect_results() || !node_->fetches.empty() || !node_->jobs.empty());
    const Range readable{kWritable.offset, kWritable.length + kReadOnly.length};
    for (const auto& [lease, memory] : node_->leases)
      require(lies_in_open_memory(memory->layout, readable), "a peer reads only memory that is open to it");
    for (const protocol::Item& item : node_->state().items.all(Kind::kExposed))
      require(item.layout.lies_within(real(readable)), "a peer reaches only exposed memory");
    require(memory_.find_first_not_of('\0') >= kWritable.offset &&
                memory_.find_first_not_of('\0', kWritable.end()) == std::string::npos,
            "a peer writes only what is writable");
  }

  template <class Type, class... Types>
  static constexpr bool kIsOneOf = (std::is_same_v<Type, Types> || ...);
  static constexpr Duration kPatience = std::chrono::seconds(10);
  /// How `attempt` reports an exception that is no Error, such as that of a failed `at`.
  static constexpr std::string_view kInternal = "out of resources";

  std::string memory_ = std::string(kReadOnly.end() + 64, '\0');
  std::shared_ptr<RecordingExecutor> node_;
  Range pool_;
  std::array<protocol::SessionId, 4> sessions_{};
  protocol::SessionId last_session_ = 0;
  bool may_echo_ = false;
  std::set<std::string> dials_;
  std::vector<protocol::OpId> ids_;
  std::list<Op> unfinished_;
  std::vector<std::pair<Range, std::weak_ptr<void>>> buffers_;
  std::list<Copy> copies_;
  Reached reached_;
};

inline PlayedNode::Reached play_script(std::string_view bytes) {
  Input script(bytes);
  PlayedNode node(script.number());
  for (int moves = 0; moves < 48 && !script.empty(); ++moves) node.play(script);
  return node.run_out();
}

inline void check_script(std::string_view bytes) { play_script(bytes); }

}  // namespace towline::fuzz
