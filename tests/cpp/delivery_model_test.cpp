// Random histories of a receiver, held against a model that recomputes everything the slow way.
#include <algorithm>
#include <list>

#include "protocol/engine.h"
#include "support.h"

namespace towline::protocol {
namespace {

using namespace std::chrono_literals;
using State = DeliveryState;

// All items take one page, so the model need not know where they lie.
constexpr std::size_t kPages = 3;
constexpr Duration kTtl = 10s;
constexpr SessionId kSession = 1;

struct Model {
  struct Parcel {
    std::string content;
    bool has_room = false;
    bool is_full = false;
    int tensors = 0;
    std::uint64_t checksum = 0;
    /// When it last had a holder.
    Time used{};
  };
  struct Delivery {
    std::string content;
    Parcel* parcel;
    State state = State::kWaiting;
    std::map<wire::RequestId, bool> committed{};
    bool confirmed = false;
    Time expires = kNever;
  };

  Parcel* find(const std::string& content) {
    const auto found = std::ranges::find(parcels, content, &Parcel::content);
    return content.empty() || found == parcels.end() ? nullptr : &*found;
  }

  bool is_held(const Parcel& parcel) const {
    return parcel.tensors > 0 ||
           std::ranges::any_of(live, [&](const auto& entry) { return entry.second.parcel == &parcel; });
  }

  void end(const std::string& key, State state, Time when) {
    live.at(key).parcel->used = when;
    live.erase(key);
    ended[key] = state;
  }

  // Senders have one of two payloads, which only content hides.
  static std::uint64_t checksum_of(wire::RequestId sender) { return sender % 3 == 0 ? 3 : 5; }

  static bool differs(wire::RequestId sender, const Delivery& delivery) {
    return delivery.content.empty() && checksum_of(sender) != delivery.parcel->checksum;
  }

  // False if the announcement is refused.
  bool announce(const wire::Announce& announce, Time now) {
    if (cancelled.contains(announce.key)) return false;
    if (!live.contains(announce.key)) {
      Parcel* known = find(announce.content);
      live.emplace(announce.key,
                   Delivery{announce.content,
                            known != nullptr ? known : &parcels.emplace_back(Parcel{announce.content})});
    }
    Delivery& delivery = live.at(announce.key);
    if (delivery.content != announce.content) return false;
    if (delivery.state == State::kReady) {
      if (differs(announce.request, delivery)) return false;
      delivery.expires = now + kTtl;
    }
    delivery.committed[announce.request] = announce.committed;
    return true;
  }

  const std::string* key_of(wire::RequestId sender) const {
    const auto found = std::ranges::find_if(
        live, [&](const auto& entry) { return entry.second.committed.contains(sender); });
    return found == live.end() ? nullptr : &found->first;
  }

  void settle(wire::RequestId sender, wire::Verdict verdict, Time now) {
    if (key_of(sender) == nullptr) return;
    const std::string key = *key_of(sender);
    Delivery& delivery = live.at(key);
    const bool ready = delivery.state == State::kReady;
    delivery.committed.erase(sender);
    delivery.confirmed = delivery.confirmed || (ready && verdict == wire::Verdict::kDelivered);
    const bool retrying = verdict == wire::Verdict::kRetrying;
    if (delivery.committed.empty() && !delivery.confirmed && !(ready && retrying)) {
      end(key, retrying ? State::kUnknown : State::kFailed, now);
    }
  }

  void update(Time now) {
    std::map<std::pair<Time, std::string>, bool> due;
    for (const auto& [key, delivery] : live) due[{delivery.expires, key}] = delivery.expires <= now;
    for (const auto& [when, is_due] : due) {
      if (is_due) end(when.second, State::kExpired, when.first);
    }
    parcels.remove_if([this](const Parcel& parcel) {
      return !is_held(parcel) && (!parcel.is_full || parcel.content.empty());
    });
    for (Parcel& parcel : parcels) {
      if (!parcel.has_room && std::ranges::count(parcels, true, &Parcel::has_room) == kPages && !evict()) {
        break;
      }
      parcel.has_room = true;
    }
    for (auto& [key, delivery] : live) {
      const bool committed =
          std::ranges::any_of(delivery.committed, [](const auto& sender) { return sender.second; });
      if (delivery.state == State::kWaiting && delivery.parcel->has_room) delivery.state = State::kReserved;
      if (delivery.state == State::kReserved && committed) delivery.state = State::kFilling;
      if (delivery.state == State::kFilling && committed && delivery.parcel->is_full) {
        delivery.state = State::kReady;
        delivery.expires = now + kTtl;
        for (const wire::RequestId sender : keys_of(delivery.committed)) {
          if (differs(sender, delivery)) others.push_back(sender);
        }
      }
    }
  }

  bool evict() {
    const auto oldest = std::ranges::min_element(
        parcels, {}, [this](const Parcel& parcel) { return is_held(parcel) ? kNever : parcel.used; });
    if (is_held(*oldest)) return false;
    parcels.erase(oldest);
    ++evictions;
    return true;
  }

  State state(const std::string& key) const {
    if (live.contains(key)) return live.at(key).state;
    if (cancelled.contains(key)) return State::kCancelled;
    return ended.contains(key) ? ended.at(key) : State::kUnknown;
  }

  std::list<Parcel> parcels;
  std::map<std::string, Delivery> live;
  std::map<std::string, State> ended;
  std::set<std::string> cancelled;
  std::uint64_t evictions = 0;
  /// Senders whose delivery has just become ready with other bytes than theirs.
  std::vector<wire::RequestId> others;
};

class History {
 public:
  explicit History(std::uint64_t seed) : dice_(seed) {
    engine_.set_time(now_);
    engine_.accepted(kSession, 1h);
    engine_.introduced(kSession, "sender:1", {});
  }

  void step() {
    engine_.set_time(now_ += 1ms);
    const std::string key = cat("key", first_key_ + dice_.below(6));
    const wire::RequestId sender = last_request_ - dice_.below(std::min<std::uint64_t>(last_request_, 7) + 1);
    const std::uint64_t roll = dice_.below(100);
    if (roll < 30) {
      announce(key);
    } else if (roll < 40) {
      engine_.received(kSession, wire::Commit{sender});
      if (const std::string* known = model_.key_of(sender)) model_.live.at(*known).committed[sender] = true;
    } else if (roll < 52) {
      const auto verdict = static_cast<wire::Verdict>(dice_.below(3));
      engine_.received(kSession, wire::Settle{sender, verdict});
      model_.settle(sender, verdict, now_);
    } else if (roll < 72) {
      end_a_copy();
    } else if (roll < 84) {
      take(key);
    } else if (roll < 95) {
      drop_a_tensor();
    } else if (roll < 97) {
      engine_.cancel(Filter{key}, Error(Code::kCancelled, "stop"));
      if (model_.live.contains(key)) model_.end(key, State::kCancelled, now_);
      model_.cancelled.insert(key);
      ++first_key_;
    } else {
      engine_.set_time(now_ += 6s);
      engine_.tick();
    }
    model_.update(now_);
    run_engine();
    for (const wire::RequestId other : std::exchange(model_.others, {})) {
      EXPECT_TRUE(refused_.contains(other));
      model_.settle(other, wire::Verdict::kFailed, now_);
      ++others_refused_;
    }
    compare();
  }

  const std::set<State>& seen() const { return seen_; }
  int others_refused() const { return others_refused_; }

 private:
  void announce(const std::string& key) {
    const std::uint64_t content = dice_.below(6);
    ++last_request_;
    const wire::Announce announce{
        last_request_, last_request_,      key, "", content < 2 ? "" : cat("content", content), manifest(),
        3'600'000,     dice_.below(2) == 0};
    engine_.received(kSession, announce);
    const bool admitted = model_.announce(announce, now_);
    run_engine();
    EXPECT_EQ(refused_.contains(announce.request), !admitted);
  }

  void end_a_copy() {
    if (copies_.empty()) return;
    const auto [op, sender] =
        *std::next(copies_.begin(), static_cast<std::ptrdiff_t>(dice_.below(copies_.size())));
    copies_.erase(op);
    if (dice_.below(4) == 0) {
      engine_.pull_ended(op, Error(Code::kExpired, "withdrawn"));
      model_.settle(sender, wire::Verdict::kFailed, now_);
    } else {
      engine_.pull_ended(op, std::nullopt);
      Model::Parcel& parcel = *model_.live.at(*model_.key_of(sender)).parcel;
      parcel.is_full = true;
      parcel.checksum = Model::checksum_of(sender);
      checksums_[offsets_.at(op)] = parcel.checksum;
    }
  }

  void take(const std::string& key) {
    handed_ = 0;
    engine_.take(engine_.new_id(), {.key = key, .deadline = now_});
    run_engine();
    ASSERT_EQ(handed_ != 0, model_.state(key) == State::kReady);
    if (handed_ == 0) return;
    ++tensors_.emplace_back(handed_, model_.live.at(key).parcel).second->tensors;
    model_.end(key, State::kTaken, now_);
  }

  void drop_a_tensor() {
    if (tensors_.empty()) return;
    std::swap(tensors_[dice_.below(tensors_.size())], tensors_.back());
    engine_.let_go(tensors_.back().first);
    --tensors_.back().second->tensors;
    tensors_.back().second->used = now_;
    tensors_.pop_back();
  }

  void run_engine() {
    while (const auto action = engine_.next_action()) {
      const auto* send = std::get_if<Send>(&*action);
      if (const auto* get = send != nullptr ? std::get_if<wire::Get>(&send->message) : nullptr) {
        if (!get->abilities.verify) copies_.emplace(get->request, get->push);
        engine_.received(kSession,
                         wire::Grant{.request = get->request,
                                     .manifest = manifest(),
                                     .checksum = get->abilities.verify ? Model::checksum_of(get->push) : 0});
      } else if (const auto* progress =
                     send != nullptr ? std::get_if<wire::Progress>(&send->message) : nullptr) {
        if (progress->step == wire::Step::kFailed) refused_.insert(progress->request);
      } else if (const auto* fill = std::get_if<Fill>(&*action)) {
        offsets_[fill->op] = fill->slot.first.offset;
      } else if (const auto* sum = std::get_if<Sum>(&*action)) {
        engine_.summed(sum->op, std::nullopt, checksums_.at(offsets_.at(sum->op)));
      } else if (const auto* stop = std::get_if<StopPull>(&*action)) {
        copies_.erase(stop->op);
        engine_.pull_ended(stop->op, std::nullopt);
      } else if (const auto* hand = std::get_if<Hand>(&*action)) {
        handed_ = hand->parcel;
        engine_.pull_ended(hand->op, std::nullopt);
      }
    }
  }

  void compare() {
    for (std::uint64_t index = 0; index < first_key_ + 6; ++index) {
      const std::string key = cat("key", index);
      ASSERT_EQ(name(engine_.state(key)), name(model_.state(key))) << key;
      seen_.insert(model_.state(key));
    }
    Stats expected;
    for (const Model::Parcel& parcel : model_.parcels) {
      (!parcel.has_room         ? expected.pool_waiters
       : model_.is_held(parcel) ? expected.pool_bytes_used
                                : expected.cache_items) += 1;
    }
    Stats stats;
    engine_.report(stats);
    ASSERT_EQ(
        std::tuple(stats.pool_bytes_used / Allocator::kAlignment, stats.cache_items, stats.pool_waiters,
                   stats.evictions),
        std::tuple(expected.pool_bytes_used, expected.cache_items, expected.pool_waiters, model_.evictions));

    // Each parcel that a committed sender could fill is being filled, once.
    std::set<const Model::Parcel*> wanted;
    for (const auto& [key, delivery] : model_.live) {
      const bool committed =
          std::ranges::any_of(delivery.committed, [](const auto& sender) { return sender.second; });
      if (delivery.state == State::kFilling && committed) wanted.insert(delivery.parcel);
    }
    for (const auto& [op, sender] : copies_) {
      ASSERT_NE(model_.key_of(sender), nullptr);
      ASSERT_EQ(wanted.erase(model_.live.at(*model_.key_of(sender)).parcel), 1U);
    }
    ASSERT_TRUE(wanted.empty());
  }

  static Manifest manifest() { return {{{"", {}, {100}}}, ""}; }

  Dice dice_;
  Time now_ = Time{} + 1h;
  Engine engine_{Options{.pool = kPages * Allocator::kAlignment, .peer_timeout = 1h, .delivery_ttl = kTtl}};
  Model model_;
  wire::RequestId last_request_ = 0;
  std::uint64_t first_key_ = 0;
  std::map<OpId, wire::RequestId> copies_;
  std::set<wire::RequestId> refused_;
  std::vector<std::pair<OpId, Model::Parcel*>> tensors_;
  /// The slot of each operation, and the checksum of what each slot holds.
  std::map<OpId, std::uint64_t> offsets_;
  std::map<std::uint64_t, std::uint64_t> checksums_;
  int others_refused_ = 0;
  OpId handed_ = 0;
  std::set<State> seen_;
};

TEST(Deliveries, AgreeWithAModel) {
  std::set<State> seen;
  int others_refused = 0;
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    History history(seed);
    for (int step = 0; step < 300; ++step) {
      history.step();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", step " << step;
    }
    seen.insert(history.seen().begin(), history.seen().end());
    others_refused += history.others_refused();
  }
  EXPECT_EQ(seen.size(), 9U) << "the histories reach every state";
  EXPECT_GT(others_refused, 0);
}

TEST(Deliveries, NeverLeaveAFinalState) {
  for (const Transition& transition : kTransitions) EXPECT_LE(transition.from, State::kReady);
}

TEST(Ledger, IsBoundedInTimeAndNumberAndOutlivesAPush) {
  Ledger<int> ledger;
  const Time start{};
  for (std::size_t index = 0; index <= Ledger<int>::kCapacity; ++index) {
    ledger.put(std::to_string(index), 1, start);
  }
  EXPECT_EQ(ledger.find("0", start), nullptr);
  EXPECT_NE(ledger.find("1", start + kLongestPush), nullptr);
  EXPECT_EQ(ledger.find("1", start + 2 * kLongestPush), nullptr);
}

}  // namespace
}  // namespace towline::protocol
