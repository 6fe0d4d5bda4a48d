// A protocol::Engine whose peers send any frames, while its own callers do ordinary things. This plays the
// runtime, and checks each action as far as a runtime relies on it.
#pragma once

#include <map>
#include <set>

#include "base/overloaded.h"
#include "layouts.h"
#include "protocol/engine.h"
#include "wire/frame.h"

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
  kCount
};

class PlayedNode {
 public:
  static constexpr std::uint64_t kPool = 4096;
  static constexpr Range kWritable{64, 64};
  static constexpr Range kReadOnly{128, 64};
  /// Of the places for sessions, the first two are for peers that push. The others are for those it dials.
  static constexpr std::uint8_t kDialled = 2;

  explicit PlayedNode(bool is_store) : engine_(options(is_store)) {
    engine_.set_time(now_);
    engine_.expose({{kWritable, true}, {kReadOnly, false}});
  }

  static Manifest item() { return {{{"", {}, {100}}}, ""}; }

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
  void run_out() {
    for (int round = 0; round < 4; ++round) wait(std::chrono::hours(1), false);
    require(unfinished_.empty(), "every operation ends");
    Stats stats;
    engine_.report(stats);
    require(stats.pool_bytes_used == 0 && stats.pool_waiters == 0, "the pool's memory returns");
    require(
        stats.sessions + stats.leases + stats.waiting_readers + stats.deliveries == 0 && engine_.is_idle(),
        "nothing of a dead peer stays");
    engine_.abort();
    settle();
    require(live_.empty(), "every operation lets go of its memory");
  }

 private:
  using OpId = protocol::OpId;

  static Options options(bool is_store) {
    Options options;
    options.pool = kPool;
    options.store = is_store;
    return options;
  }

  OpId begin() {
    const OpId op = engine_.new_id();
    unfinished_.insert(op);
    live_.insert(op);
    return op;
  }

  void receive(std::size_t place, std::string_view body) {
    wire::Message message;
    // The real network would hang up. Going on lets a script survive damage to one of its frames.
    if (!accepts(Code::kRefused, [&] { message = wire::decode("size" + std::string(body)); })) return;
    may_echo_ = may_echo_ || body.find(kInternal) != std::string_view::npos;
    if (place < kDialled && !engine_.is_open(sessions_[place])) {
      engine_.accepted(sessions_[place] = ++last_session_, kPatience);
      engine_.introduced(sessions_[place], "pusher:1", {});
    }
    engine_.heard(sessions_[place]);
    engine_.received(sessions_[place], std::move(message));
  }

  void make(Move move, std::uint8_t choice) {
    const auto bit = [choice](unsigned which) { return ((choice >> which) & 1U) != 0; };
    const std::string key = bit(0) ? "b" : "a";
    const std::string peer = bit(1) ? "b:1" : "a:1";
    const std::string content = bit(2) ? "c" : "";
    const Duration timeout = bit(3) ? Duration::zero() : kPatience;
    const auto manifest = [] { return std::make_shared<const Manifest>(item()); };
    const auto region = [] { return std::make_shared<const Layout>(Layout::of_pieces({kWritable})); };
    switch (move) {
      case Move::kPut:
        return engine_.put(begin(), {{key, content}, bit(1) ? 2U : 1U, kPatience});
      case Move::kGet:
        return engine_.get(begin(), {peer, {key, content}, timeout, !bit(4)});
      case Move::kPush:
        return engine_.push(begin(), {{key}}, {{peer, "a:1"}, content, manifest(), timeout});
      case Move::kTake:
        return engine_.take(begin(), {key, content, bit(4) ? manifest() : nullptr, now_ + timeout});
      case Move::kWatch:
        return engine_.watch(begin(), bit(0) ? std::vector{peer} : std::vector<std::string>());
      case Move::kCancel:
        if (live_.contains(choice)) engine_.cancel(choice, Error(Code::kCancelled, "by the caller"));
        return;
      case Move::kCancelAt:
        return engine_.cancel_at(begin(), {peer}, {key}, timeout);
      case Move::kRead:
        return engine_.read(begin(), region(), {peer, {}, kPatience, false, {}, 0, {kWritable}});
      case Move::kWrite:
        return engine_.write(begin(), region(), {peer, kPatience, {kWritable}});
      case Move::kAnswerDial:
        return answer_dial(kDialled + (bit(0) ? 1 : 0), bit(1), bit(2));
      case Move::kEndCopy:
        if (!copying_.empty()) end_copy(*copying_.begin(), bit(0));
        return;
      case Move::kHangUp:
        return engine_.closed(sessions_[choice % sessions_.size()], Error(Code::kPeerLost, "it hung up"));
      case Move::kWait:
        return wait(std::chrono::milliseconds(8 * choice * choice), bit(0));
      default:
        if (const OpId op = begin(); !engine_.lookup(op, "c")) {
          unfinished_.erase(op);
          live_.erase(op);
        }
    }
  }

  void answer_dial(std::size_t place, bool fails, bool lasting) {
    if (dials_.empty()) return;
    const std::string address = std::move(dials_.extract(dials_.begin()).value());
    if (fails) return engine_.dial_failed(address, Error(Code::kPeerLost, "nobody listens"), lasting);
    sessions_[place] = ++last_session_;
    engine_.opened(address, {.session = last_session_, .incarnation = place, .ranks_later = lasting},
                   kPatience);
  }

  void end_copy(OpId op, bool fails) {
    copying_.erase(op);
    engine_.pull_ended(op, fails ? Outcome(Error(Code::kExpired, "the lease ended")) : std::nullopt);
  }

  void wait(Duration span, bool peers_talk) {
    engine_.set_time(now_ += span);
    for (const protocol::SessionId session : sessions_) {
      if (peers_talk) engine_.heard(session);
    }
    engine_.tick();
    settle();
    require(engine_.next_deadline() >= now_, "a tick does all that is due");
  }

  void check_sent(wire::Message message) const {
    const std::string frame = wire::encode(std::move(message));
    require(may_echo_ || frame.find(kInternal) == std::string::npos, "no frame makes the engine stumble");
    require(accepts(Code::kRefused, [&] { wire::decode(frame); }), "a node can read what a node sends");
  }

  static void check_slot(const Slot& slot, const Manifest& manifest) {
    manifest.check();
    require(manifest.placed_bytes() <= slot.length, "an item fits its slot");
  }

  void forget(OpId op) {
    require(live_.erase(op) == 1 && !unfinished_.contains(op),
            "an operation is forgotten once, after its end");
    require(!copying_.contains(op), "no copy outlasts its operation");
    require(std::ranges::none_of(loans_, [op](const auto& loan) { return loan.second == op; }),
            "no loan outlasts its item");
    if (const auto slot = slots_.extract(op)) engine_.free_slot(slot.mapped());
    if (const auto parcel = parcels_.extract(op)) engine_.let_go(parcel.mapped());
  }

  void settle() {
    const auto adopt = [this](OpId op) {
      require(live_.insert(op).second && unfinished_.insert(op).second, "an operation's id is new");
    };
    const Overloaded perform{
        [&](protocol::Dial& dial) { require(dials_.insert(dial.address).second, "one dial at a time"); },
        [&](protocol::Send& send) { check_sent(std::move(send.message)); },
        [&](protocol::SendWrite& send) { check_sent(std::move(send.write)); },
        [&](protocol::Reserved& room) {
          std::vector<Range> all(room.slot.extents().begin(), room.slot.extents().end());
          for (const auto& [op, held] : slots_) std::ranges::copy(held.extents(), std::back_inserter(all));
          std::ranges::sort(all, {}, &Range::offset);
          require(live_.contains(room.op) && all.back().end() <= kPool, "a slot lies in the pool");
          const auto meet = [](Range first, Range next) { return next.offset < first.end(); };
          require(std::ranges::adjacent_find(all, meet) == all.end(), "slots do not overlap");
          slots_.emplace(room.op, room.slot);
        },
        [&](protocol::Lend& lend) {
          if (!engine_.is_lent(lend.claim, lend.item)) return;
          require(live_.contains(lend.item) && loans_.emplace(lend.claim, lend.item).second,
                  "a request borrows one item, which exists");
          if (!lend.select.empty()) engine_.decline(lend.claim, Error(Code::kInvalidArgument, "select"));
        },
        [&](protocol::Recall& recall) {
          loans_.erase(recall.claim);
          engine_.recalled(recall.claim);
        },
        [&](protocol::StartPull& pull) {
          if (!engine_.is_copying(pull.op)) return;
          require(live_.contains(pull.op) && copying_.insert(pull.op).second, "an operation copies once");
          if (slots_.contains(pull.op)) check_slot(slots_.at(pull.op), pull.grant.manifest);
        },
        [&](protocol::Sum& sum) { engine_.summed(sum.op, std::nullopt, 1); },
        [&](protocol::StopPull& stop) { end_copy(stop.op, true); },
        [&](protocol::Fill& fill) {
          adopt(fill.op);
          check_slot(fill.slot, *fill.manifest);
        },
        [&](protocol::Hand& hand) {
          check_slot(hand.slot, *hand.manifest);
          require(live_.contains(hand.op) && parcels_.emplace(hand.op, hand.parcel).second,
                  "a take gets one item");
          end_copy(hand.op, false);
        },
        [&](protocol::Open& open) {
          adopt(open.op);
          require(open.layout->lies_within(
                      {kWritable.offset, kWritable.length + (open.is_write ? 0 : kReadOnly.length)}),
                  "a peer reaches only exposed memory, and writes only what is writable");
        },
        [&](protocol::Finish& finish) {
          require(unfinished_.erase(finish.op) == 1, "an operation ends once");
          require(!copying_.contains(finish.op), "a final status follows the last byte");
        },
        [&](protocol::Forget& gone) { forget(gone.op); },
        [](auto& /*other*/) {},
    };
    for (int count = 0; auto action = engine_.next_action(); ++count) {
      require(count < 100'000, "the engine comes to rest");
      std::visit(perform, *action);
    }
  }

  static constexpr Duration kPatience = std::chrono::seconds(10);
  /// How `attempt` reports an exception that is no Error, such as that of a failed `at`.
  static constexpr std::string_view kInternal = "out of resources";

  protocol::Engine engine_;
  Time now_ = Time{} + std::chrono::hours(1);
  std::array<protocol::SessionId, 4> sessions_{};
  protocol::SessionId last_session_ = 0;
  bool may_echo_ = false;
  std::set<std::string> dials_;
  std::set<OpId> unfinished_;
  std::set<OpId> live_;
  std::set<OpId> copying_;
  std::map<OpId, Slot> slots_;
  std::map<OpId, OpId> parcels_;
  std::map<protocol::RemoteRequestId, OpId> loans_;
};

inline void check_script(std::string_view bytes) {
  Input script(bytes);
  PlayedNode node(script.number() % 2 == 1);
  for (int moves = 0; moves < 48 && !script.empty(); ++moves) node.play(script);
  node.run_out();
}

}  // namespace towline::fuzz
