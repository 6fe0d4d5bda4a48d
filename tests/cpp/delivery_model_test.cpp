// Random histories of a receiver, held against a model that recomputes everything the slow way.
#include <algorithm>
#include <list>

#include "memory/checksum.h"
#include "memory/copy.h"
#include "protocol/delivery_state.h"
#include "recording_executor.h"
#include "support.h"

namespace towline::protocol {
namespace {

using namespace std::chrono_literals;

// All items take one page, so the model need not know where they lie.
constexpr std::size_t kPages = 3;
constexpr std::uint64_t kItemBytes = 100;
constexpr Duration kTtl = 10s;
constexpr SessionId kSession = 1;

struct Model {
  struct Item {
    std::string content;
    bool has_room = false;
    bool is_full = false;
    int tensors = 0;
    char filling = 0;
    /// When it last had a holder.
    Time used{};
  };
  struct Delivery {
    std::string content;
    Item* item;
    DeliveryState state = DeliveryState::kWaiting;
    std::map<wire::RequestId, bool> committed{};
    bool confirmed = false;
    Time expires = kNever;
  };

  Item* find(const std::string& content) {
    const auto found = std::ranges::find(items, content, &Item::content);
    return content.empty() || found == items.end() ? nullptr : &*found;
  }

  bool is_held(const Item& item) const {
    return item.tensors > 0 ||
           std::ranges::any_of(live, [&](const auto& entry) { return entry.second.item == &item; });
  }

  void end(const std::string& key, DeliveryState state, Time when) {
    live.at(key).item->used = when;
    live.erase(key);
    ended[key] = state;
  }

  // Senders have one of two payloads, which only content hides.
  static char filling_of(wire::RequestId sender) { return sender % 3 == 0 ? 3 : 5; }

  static bool differs(wire::RequestId sender, const Delivery& delivery) {
    return delivery.content.empty() && filling_of(sender) != delivery.item->filling;
  }

  // False if the announcement is refused.
  bool announce(const wire::Announce& announce, Time now) {
    if (cancelled.contains(announce.key)) return false;
    if (!live.contains(announce.key)) {
      Item* known = find(announce.content);
      live.emplace(
          announce.key,
          Delivery{announce.content, known != nullptr ? known : &items.emplace_back(Item{announce.content})});
    }
    Delivery& delivery = live.at(announce.key);
    if (delivery.content != announce.content) return false;
    delivery.committed[announce.request] = announce.committed;
    if (delivery.state != DeliveryState::kReady) return true;
    // It is a sender until it has been compared, and so may be the last to leave.
    if (differs(announce.request, delivery)) {
      settle(announce.request, wire::Verdict::kFailed, now);
      return false;
    }
    delivery.expires = now + kTtl;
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
    const bool ready = delivery.state == DeliveryState::kReady;
    delivery.committed.erase(sender);
    delivery.confirmed = delivery.confirmed || (ready && verdict == wire::Verdict::kDelivered);
    const bool retrying = verdict == wire::Verdict::kRetrying;
    if (delivery.committed.empty() && !delivery.confirmed && !(ready && retrying)) {
      end(key, retrying ? DeliveryState::kUnknown : DeliveryState::kFailed, now);
    }
  }

  void give_room() {
    items.remove_if(
        [this](const Item& item) { return !is_held(item) && (!item.is_full || item.content.empty()); });
    for (Item& item : items) {
      if (!item.has_room && std::ranges::count(items, true, &Item::has_room) == kPages && !evict()) {
        break;
      }
      item.has_room = true;
    }
  }

  // Room is given after each expiry, as it would have been had the clock not jumped.
  void update(Time now) {
    std::map<std::pair<Time, std::string>, bool> due;
    for (const auto& [key, delivery] : live) due[{delivery.expires, key}] = delivery.expires <= now;
    for (const auto& [when, is_due] : due) {
      if (!is_due) break;
      end(when.second, DeliveryState::kExpired, when.first);
      give_room();
    }
    give_room();
    for (auto& [key, delivery] : live) {
      const bool committed =
          std::ranges::any_of(delivery.committed, [](const auto& sender) { return sender.second; });
      if (delivery.state == DeliveryState::kWaiting && delivery.item->has_room)
        delivery.state = DeliveryState::kReserved;
      if (delivery.state == DeliveryState::kReserved && committed) delivery.state = DeliveryState::kFilling;
      if (delivery.state == DeliveryState::kFilling && committed && delivery.item->is_full) {
        delivery.state = DeliveryState::kReady;
        delivery.expires = now + kTtl;
        for (const auto& [sender, is_committed] : delivery.committed) {
          if (differs(sender, delivery)) others.push_back(sender);
        }
      }
    }
  }

  bool evict() {
    const auto oldest = std::ranges::min_element(
        items, {}, [this](const Item& item) { return is_held(item) ? kNever : item.used; });
    if (is_held(*oldest)) return false;
    items.erase(oldest);
    ++evictions;
    return true;
  }

  DeliveryState state(const std::string& key) const {
    if (live.contains(key)) return live.at(key).state;
    if (cancelled.contains(key)) return DeliveryState::kCancelled;
    return ended.contains(key) ? ended.at(key) : DeliveryState::kUnknown;
  }

  std::list<Item> items;
  std::map<std::string, Delivery> live;
  std::map<std::string, DeliveryState> ended;
  std::set<std::string> cancelled;
  std::uint64_t evictions = 0;
  /// Senders whose delivery has just become ready with other bytes than theirs.
  std::vector<wire::RequestId> others;
};

class History {
 public:
  explicit History(std::uint64_t seed) : dice_(seed) { node_->accept(kSession, 1h, "sender:1"); }
  History(const History&) = delete;
  History& operator=(const History&) = delete;
  ~History() {
    node_->turn([](Engine& engine) { engine.abort(); });
  }

  void step() {
    node_->time += 1ms;
    const std::string key = cat("key", first_key_ + dice_.below(6));
    const wire::RequestId sender = last_request_ - dice_.below(std::min<std::uint64_t>(last_request_, 7) + 1);
    const std::uint64_t roll = dice_.below(100);
    if (roll < 30) {
      announce(key);
    } else if (roll < 40) {
      node_->receive(kSession, wire::Commit{sender});
      if (const std::string* known = model_.key_of(sender)) model_.live.at(*known).committed[sender] = true;
    } else if (roll < 52) {
      const auto verdict = static_cast<wire::Verdict>(dice_.below(3));
      node_->receive(kSession, wire::Settle{sender, verdict});
      model_.settle(sender, verdict, now_);
    } else if (roll < 72) {
      end_a_copy();
    } else if (roll < 84) {
      take(key);
    } else if (roll < 95) {
      drop_a_tensor();
    } else if (roll < 97) {
      node_->turn([&](Engine& engine) { engine.cancel(Filter{key}, {}, by_the_caller()); });
      if (model_.live.contains(key)) model_.end(key, DeliveryState::kCancelled, now_);
      model_.cancelled.insert(key);
      ++first_key_;
    } else {
      node_->jump(6s);
    }
    model_.update(now_);
    play_senders();
    for (const wire::RequestId other : std::exchange(model_.others, {})) {
      EXPECT_TRUE(refused_.contains(other));
      model_.settle(other, wire::Verdict::kFailed, now_);
      ++others_refused_;
    }
    compare();
  }

  const std::set<DeliveryState>& seen() const { return seen_; }
  int others_refused() const { return others_refused_; }

 private:
  void announce(const std::string& key) {
    const std::uint64_t content = dice_.below(6);
    ++last_request_;
    const wire::Announce announce{last_request_,
                                  last_request_,
                                  key,
                                  "",
                                  content < 2 ? "" : cat("content", content),
                                  manifest_of(kItemBytes),
                                  3'600'000,
                                  dice_.below(2) == 0};
    node_->receive(kSession, announce);
    const bool admitted = model_.announce(announce, now_);
    play_senders();
    EXPECT_EQ(refused_.contains(announce.request), !admitted);
  }

  void end_a_copy() {
    if (copies_.empty()) return;
    const auto [op, sender] =
        *std::next(copies_.begin(), static_cast<std::ptrdiff_t>(dice_.below(copies_.size())));
    copies_.erase(op);
    const auto transfer = std::ranges::find(node_->fetches, op, &RecordingExecutor::Fetch::request)->transfer;
    if (dice_.below(4) == 0) {
      transfer->end(Error(Code::kExpired, "withdrawn"));
      model_.settle(sender, wire::Verdict::kFailed, now_);
    } else {
      scatter(payload_of(sender).data(), transfer->destination(), {0, kItemBytes});
      transfer->end(std::nullopt);
      Model::Item& item = *model_.live.at(*model_.key_of(sender)).item;
      item.is_full = true;
      item.filling = Model::filling_of(sender);
    }
  }

  void take(const std::string& key) {
    const Op op = node_->start(calls::take(key, {.timeout = 0s}));
    ASSERT_EQ(!outcome_of(op), model_.state(key) == DeliveryState::kReady);
    if (outcome_of(op)) return;
    const auto& [tensor, item] = tensors_.emplace_back(op.result().tensors.at(0), model_.live.at(key).item);
    EXPECT_EQ(*static_cast<const char*>(tensor.data), item->filling);
    ++item->tensors;
    model_.end(key, DeliveryState::kTaken, now_);
  }

  void drop_a_tensor() {
    if (tensors_.empty()) return;
    std::swap(tensors_[dice_.below(tensors_.size())], tensors_.back());
    --tensors_.back().second->tensors;
    tensors_.back().second->used = now_;
    tensors_.pop_back();
  }

  static std::vector<char> payload_of(wire::RequestId sender) {
    return std::vector<char>(kItemBytes, Model::filling_of(sender));
  }

  void answer(const wire::Get& get) {
    std::vector<char> payload = payload_of(get.push);
    const std::uint64_t checksum = get.abilities.verify ? Checksum::of(Layout::of({view_of(payload)})) : 0;
    if (!get.abilities.verify) copies_.emplace(get.request, get.push);
    node_->receive(
        kSession,
        wire::Grant{.request = get.request, .manifest = manifest_of(kItemBytes), .checksum = checksum});
  }

  void play_senders() {
    for (; !node_->frames.empty(); node_->frames.pop_front()) {
      const wire::Message message = node_->frames.front().message();
      if (const auto* get = std::get_if<wire::Get>(&message)) answer(*get);
      if (const auto* release = std::get_if<wire::Release>(&message)) copies_.erase(release->request);
      const auto* progress = std::get_if<wire::Progress>(&message);
      if (progress != nullptr && progress->step == wire::Step::kFailed) refused_.insert(progress->request);
    }
  }

  void compare() {
    for (std::uint64_t index = 0; index < first_key_ + 6; ++index) {
      const std::string key = cat("key", index);
      ASSERT_EQ(name(node_->state().deliveries.state(key, now_)), name(model_.state(key))) << key;
      seen_.insert(model_.state(key));
    }
    Stats expected;
    for (const Model::Item& item : model_.items) {
      (!item.has_room         ? expected.pool_waiters
       : model_.is_held(item) ? expected.pool_bytes_used
                              : expected.cache_items) += 1;
    }
    const Stats stats = node_->stats();
    ASSERT_EQ(
        std::tuple(stats.pool_bytes_used / Allocator::kAlignment, stats.cache_items, stats.pool_waiters,
                   stats.evictions),
        std::tuple(expected.pool_bytes_used, expected.cache_items, expected.pool_waiters, model_.evictions));

    // Each item that a committed sender could fill is being filled, once.
    std::set<const Model::Item*> wanted;
    for (const auto& [key, delivery] : model_.live) {
      const bool committed =
          std::ranges::any_of(delivery.committed, [](const auto& sender) { return sender.second; });
      if (delivery.state == DeliveryState::kFilling && committed) wanted.insert(delivery.item);
    }
    for (const auto& [op, sender] : copies_) {
      ASSERT_NE(model_.key_of(sender), nullptr);
      ASSERT_EQ(wanted.erase(model_.live.at(*model_.key_of(sender)).item), 1U);
    }
    ASSERT_TRUE(wanted.empty());
  }

  Dice dice_;
  const Options options_{.pool = kPages * Allocator::kAlignment, .peer_timeout = 1h, .delivery_ttl = kTtl};
  const std::shared_ptr<RecordingExecutor> node_ =
      std::make_shared<RecordingExecutor>(options_, std::make_shared<Pool>(options_));
  const Time& now_ = node_->time;
  Model model_;
  wire::RequestId last_request_ = 0;
  std::uint64_t first_key_ = 0;
  std::map<OpId, wire::RequestId> copies_;
  std::set<wire::RequestId> refused_;
  std::vector<std::pair<Tensor, Model::Item*>> tensors_;
  int others_refused_ = 0;
  std::set<DeliveryState> seen_;
};

TEST(Deliveries, AgreeWithAModel) {
  std::set<DeliveryState> seen;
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
  for (const Transition& transition : kTransitions) EXPECT_LE(transition.from, DeliveryState::kReady);
}

TEST(Deliveries, TombstonesAreBoundedInTimeAndNumberAndOutliveAPush) {
  DeliveryTable table;
  const Time start{};
  for (std::size_t index = 0; index <= ExpiringMap<bool>::kCapacity; ++index)
    table.forbid({std::to_string(index)}, start);
  EXPECT_FALSE(table.is_forbidden({"0"}, start));
  EXPECT_TRUE(table.is_forbidden({"1"}, start + kLongestPush));
  EXPECT_FALSE(table.is_forbidden({"1"}, start + 2 * kLongestPush));
}

}  // namespace
}  // namespace towline::protocol
