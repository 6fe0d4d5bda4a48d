// One node under a virtual clock, with the test in the role of the network and the transports.
#pragma once

#include "recording_executor.h"
#include "support.h"

namespace towline::protocol {

using namespace std::chrono_literals;

constexpr SessionId kFirst = 1;
constexpr SessionId kSecond = 2;
/// Too large to travel inside a message.
constexpr std::uint64_t kBulk = 2 * wire::kMaxInlineBytes;

/// A thread that is inside a gate, until it is reset.
using Inside = std::unique_ptr<Gate::Pass>;

class EngineTest : public testing::Test {
 protected:
  explicit EngineTest(const Options& options = {.pool = 8 * kMiB, .max_lease = 60s, .receive_share = 0.25})
      : node(std::make_shared<RecordingExecutor>(options, std::make_shared<Pool>(options))) {}

  void TearDown() override {
    node->turn([](Engine& engine) { engine.abort(); });
    pass(2s);
    EXPECT_EQ(node->state().ops.size() + node->state().leases.all.size(), 0U) << "closing ends everything";
  }

  // The messages of one kind since the last call for that kind, with their sessions.
  template <class Kind>
  std::vector<std::pair<SessionId, Kind>> sent_to() {
    std::vector<std::pair<SessionId, Kind>> found;
    for (RecordingExecutor::Frame& frame : std::exchange(node->frames, {})) {
      if (!std::holds_alternative<Kind>(frame.message())) {
        node->frames.push_back(std::move(frame));
        continue;
      }
      found.emplace_back(frame.session, std::get<Kind>(seen_.emplace_back(frame).message()));
    }
    return found;
  }

  template <class Kind>
  std::vector<Kind> sent() {
    std::vector<Kind> found;
    for (auto& [session, message] : sent_to<Kind>()) found.push_back(std::move(message));
    return found;
  }

  // Lets time pass as a punctual node would, hearing from the sessions in `talking`.
  void pass(Duration span, const std::vector<SessionId>& talking = {kFirst, kSecond}) {
    for (const Time end = now + span; now < end;)
      node->jump(std::clamp(node->next_deadline(), now, end) - now, talking);
  }

  void open(const std::string& address, const Engine::Contact& contact) {
    std::erase(node->dials, address);
    node->turn([&](Engine& engine) { engine.opened(address, contact, 5s); });
  }

  // Returns their number.
  std::size_t fail_dials() {
    const std::vector<std::string> dials = std::exchange(node->dials, {});
    const Error why = make_error(Code::kUnavailable, Reason::kNobodyListens, "nobody listens");
    for (const std::string& address : dials)
      node->turn([&](Engine& engine) { engine.dial_failed(address, why, false); });
    return dials.size();
  }

  // These two use memory that only the operation holds.
  Op put(Seconds ttl = 300s) {
    return node->start(calls::put("key", {{tracked_tensor()}}, {.ttl = ttl, .copy = false}));
  }
  Op get(Seconds timeout) {
    return node->start(calls::get("peer:1", "key", {.timeout = timeout, .out = {{tracked_tensor()}}}));
  }
  bool keeps_memory() const { return !memory_.expired(); }

  // A reader of "key", for which a thread reads.
  Inside lease(SessionId session) {
    node->accept(session, 5s);
    node->receive(session, wire::Get{7, "key"});
    return std::make_unique<Gate::Pass>(node->leases.at({session, 7})->gate);
  }

  // Grants a request of this node, and starts a thread to write.
  Inside grant(SessionId session, wire::RequestId request, std::uint64_t bytes = kBulk) {
    node->receive(session, wire::Grant{request, manifest_of(bytes)});
    return std::make_unique<Gate::Pass>(node->fetches.at(node->fetches.size() - 1).transfer->gate());
  }

  Inside copying(const Op& get) {
    open("peer:1", {kFirst});
    return grant(kFirst, id_of(get));
  }
  bool is_stopped() const { return node->fetches.back().transfer->gate().is_closed(); }

  // A put that copies, whose copy has yet to run.
  Op stage(const std::string& key, std::uint64_t mebibytes) {
    return node->start(calls::put(key, {{new_tensor(mebibytes * kMiB)}}, {.timeout = 10s}));
  }
  Op empty(std::int64_t mebibytes) { return node->start(calls::empty({mebibytes, 1024, 1024}, {}, 10s)); }

  const std::shared_ptr<RecordingExecutor> node;
  const Time& now = node->time;

 private:
  Tensor tracked_tensor() {
    Tensor tensor = new_tensor(kBulk);
    memory_ = tensor.owner;
    return tensor;
  }

  std::weak_ptr<void> memory_;
  /// Keeps the payloads of the messages that were handed out.
  std::deque<RecordingExecutor::Frame> seen_;
};

}  // namespace towline::protocol
