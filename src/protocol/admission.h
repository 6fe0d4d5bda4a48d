#pragma once

#include <array>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/clock.h"
#include "memory/pool_space.h"
#include "protocol/fit_queue.h"
#include "towline/stats.h"

namespace towline::protocol {

/// What a slot is for.
enum class Use : std::uint8_t {
  kReceived,  ///< The destination of a get or a push.
  kOffer,     ///< The copy that a put or a push makes.
  kTensor,    ///< `Node::empty` and `Node::keep`.
};

/// Decides who gets room in the pool, and when. A request gets all that it asks for, or nothing.
///
/// Requests are served in order, but one is passed for as long as it would not fit even after the *transient*
/// slots were freed. Those are the slots that seem about to be freed: they are young, or others like them are
/// still being freed. A slot that outstays that is *lasting*, and holds up nobody who fits beside it.
///
/// Offers cannot fill the share that is kept for receiving, and one that waits for its own share holds up no
/// receiver. So a stage whose readers are slow can still take its input.
class Admission {
 public:
  /// Never zero, and never used twice.
  using Id = std::uint64_t;
  struct Request {
    Use use;
    std::uint64_t bytes;
    std::string key{};
    /// A put may take the room of the offer that it replaces.
    bool is_put = false;
  };
  struct Decision {
    Id id;
    /// Granted to `id`, unless `replaced` is set.
    Slot slot{};
    /// The offer that must be withdrawn for put `id`. Its room is set aside, and granted once it is freed.
    Id replaced = 0;
    /// The items whose slots have been freed for it.
    std::vector<Id> evicted{};
  };

  explicit Admission(const Options& options);

  /// Throws kPoolFull if no wait could help.
  void request(Id id, Request request);
  /// Call it until it has nothing more. `lent` is the pool memory that is offered without a copy.
  std::optional<Decision> decide(std::uint64_t lent, Time now) {
    return waiting_ == 0 && inherited_.empty() ? std::nullopt : decide_next(lent, now);
  }
  /// When `decide` is next needed if nothing else happens, as slots will then count as lasting.
  Time next_review() const { return review_; }
  bool is_waiting(Id id) const;
  /// Why a request is still waiting.
  Error shortage(Id id, std::uint64_t lent) const;
  /// False if the request is not waiting.
  bool withdraw(Id id);

  void free(const Slot& slot);
  /// Items are evicted in the order of these calls.
  void set_evictable(const Slot& slot, Id item);
  /// Undoes that.
  void pin(const Slot& slot);
  /// A put's copy has become the offer of its key.
  void set_offered(const Slot& slot, Id offer);

  void report(Stats& stats) const;
  /// The largest slots that cannot be evicted.
  std::vector<std::pair<Id, HolderStats>> holders(std::size_t most, Time now) const;

 private:
  enum class State : std::uint8_t {
    kQueued,
    kInheriting,  ///< It has a slot, of which the offer that it replaces still uses a part.
    kAbandoned,   ///< It was withdrawn while inheriting.
    kTransient,
    kLasting,
    kEvictable,
  };
  struct Entry {
    Id id;
    Request request;
    std::uint64_t turn;
    State state = State::kQueued;
    Slot slot{};
    Time since{};
    std::list<Entry*>::iterator among_transient{};
    /// The offer that its slot has become.
    Id offer = 0;
    /// Of a put that waits, the offer whose room it may take. Of an offer, the put that has taken it.
    Entry* predecessor = nullptr;
    Entry* heir = nullptr;
    /// Only the first release of a slot is a sign that others will follow.
    bool was_cached = false;
  };
  /// Receiving, or sending.
  struct Side {
    FitQueue<Entry> queue;
    /// The first in the queue that transient slots could make room for, as of the latest decision.
    Id first = 0;
    std::list<Entry*> transient;
    std::uint64_t transient_bytes = 0;
    /// When one of its slots was last freed. `decide` fills that in.
    Time last_release{};
    bool has_released = false;
  };

  Side& side_of(const Entry& entry) { return sides_[entry.request.use == Use::kReceived ? 0 : 1]; }
  std::optional<Decision> decide_next(std::uint64_t lent, Time now);
  Time age_slots(Time now);
  Entry* first_in_line(Side& side, std::uint64_t offered);
  bool is_within_share(const Entry& entry, std::uint64_t offered) const;
  bool would_fit(const Entry& entry);
  void allocate(Entry& entry, Decision& decision);
  Decision grant(Entry& entry, Decision decision, Time now);
  Decision replace(Entry& put);
  void dequeue(Entry& entry);
  void end_wait();
  void set_state(Entry& entry, State state);
  void unlist_offer(Entry& offer);
  void match_put(std::string_view key);

  PoolSpace space_;
  /// The pool as it would be with its lasting slots alone.
  Allocator lasting_;
  std::uint64_t offer_limit_;
  std::uint64_t copied_ = 0;
  std::unordered_map<Id, Entry> entries_;
  std::array<Side, 2> sides_;
  std::uint64_t last_turn_ = 0;
  std::size_t waiting_ = 0;
  Time waiting_since_ = kNever;
  Time review_ = kNever;
  /// By key: its offer at turn zero, and then the puts that wait.
  std::map<std::pair<std::string_view, std::uint64_t>, Entry*> puts_;
  /// The puts whose predecessors have just been freed.
  std::vector<Entry*> inherited_;
  /// The length and the id of each slot that cannot be evicted.
  std::set<std::pair<std::uint64_t, Id>, std::greater<>> largest_first_;
};

}  // namespace towline::protocol
