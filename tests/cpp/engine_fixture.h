// The protocol under a virtual clock, with the test in the role of the network and the transports.
#pragma once

#include "protocol/engine.h"
#include "support.h"

namespace towline::protocol {

using namespace std::chrono_literals;

constexpr SessionId kFirst = 1;
constexpr SessionId kSecond = 2;

class EngineTest : public testing::Test {
 protected:
  EngineTest() { engine.set_time(now); }

  // The actions of one kind since the last call for that kind.
  template <class Kind>
  std::vector<Kind> taken() {
    while (auto action = engine.next_action()) seen_.push_back(std::move(*action));
    std::vector<Kind> found;
    std::erase_if(seen_, [&](const Action& action) {
      if (const auto* match = std::get_if<Kind>(&action)) found.push_back(*match);
      return std::holds_alternative<Kind>(action);
    });
    return found;
  }

  template <class Kind>
  std::vector<Kind> sent() {
    std::vector<Kind> found;
    for (const Send& send : taken<Send>()) {
      if (const auto* match = std::get_if<Kind>(&send.message)) found.push_back(*match);
    }
    return found;
  }

  Outcome finished(OpId op) {
    const auto all = taken<Finish>();
    if (all.size() != 1 || all[0].op != op) {
      return make_error(Code::kPending, all.size(), " operations finished");
    }
    return all[0].outcome;
  }

  // Lets time pass as a punctual node would, hearing from the sessions in `talking`.
  void pass(Duration span, std::initializer_list<SessionId> talking = {kFirst, kSecond}) {
    for (const Time end = now + span; now < end;) jump(std::min(engine.next_deadline(), end) - now, talking);
  }

  void jump(Duration span, std::initializer_list<SessionId> talking = {}) {
    engine.set_time(now += span);
    for (const SessionId session : talking) engine.heard(session);
    engine.tick();
  }

  RemoteRequestId lease(SessionId session) {
    engine.accepted(session, 5s);
    engine.received(session, wire::Get{7, "key"});
    EXPECT_EQ(taken<Lend>().size(), 1U);
    return {session, 7};
  }

  void copying(OpId op, Duration timeout) {
    engine.get(op, {"peer:1", {"key"}, timeout, false});
    engine.opened("peer:1", {kFirst}, 5s);
    engine.received(kFirst, wire::Grant{.request = op});
    EXPECT_EQ(taken<StartPull>().size(), 1U);
  }

  void reserve(OpId op, Use use, std::uint64_t mebibytes) {
    engine.reserve(op, {use, mebibytes * kMiB, now + 10s, {cat("key", op)}});
  }

  Time now = Time{} + 1h;
  Engine engine{Options{.pool = 8 * kMiB, .max_lease = 60s, .receive_share = 0.25}};

 private:
  std::vector<Action> seen_;
};

}  // namespace towline::protocol
