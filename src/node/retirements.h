#pragma once

#include <functional>
#include <list>
#include <map>
#include <set>

#include "protocol/ids.h"
#include "wire/messages.h"

namespace towline {

/// Tells neighbours when GPU memory that they may have mapped is no longer exported, and hears when they have
/// closed their mappings. It gives the same answers for this node. All calls need the node's lock.
class Retirements {
 public:
  using SessionId = protocol::SessionId;
  using Send = std::function<void(SessionId, wire::Message&&)>;

  /// How long a neighbour is waited for. It may be frozen, or its GPU may be busy.
  static constexpr Duration kPatience = std::chrono::seconds(2);

  Retirements(Send send, std::function<void(const std::string&)> warn)
      : send_(std::move(send)), warn_(std::move(warn)) {}

  void note_granted(SessionId session, const ExportSet& exports);
  /// Tells of those that have been retired since the last time.
  void announce(Time now);
  /// Calls `then` once no neighbour is awaited for any of the addresses. False, and no call, if none is now.
  bool await(Range addresses, std::function<void()> then);
  void on_retired(SessionId session, std::uint64_t region);

  /// Answers a Retire, once all of `mappings` have expired.
  void answer(SessionId session, std::uint64_t region, std::vector<std::weak_ptr<const void>> mappings,
              Time now);

  void end_session(SessionId session);
  void tick(Time now);
  Time next_deadline() const { return next_; }

 private:
  struct Granted {
    std::weak_ptr<const Export> exported;
    Range addresses;
    Export::Kind kind;
    std::set<SessionId> sessions{};
  };
  struct Awaited {
    SessionId session;
    std::uint64_t region;
    Range addresses;
    Export::Kind kind;
    Time deadline;
  };
  struct Owed {
    SessionId session;
    std::uint64_t region;
    std::vector<std::weak_ptr<const void>> mappings;
    Time deadline;
  };

  bool is_awaited(Range addresses) const;
  void look_again_by(Time when) { next_ = std::min(next_, when); }

  const Send send_;
  const std::function<void(const std::string&)> warn_;
  std::map<std::uint64_t, Granted> granted_;
  std::list<Awaited> awaited_;
  std::list<std::pair<Range, std::function<void()>>> waiters_;
  std::list<Owed> owed_;
  Time next_ = kNever;
};

}  // namespace towline
