#pragma once

#include "network.h"
#include "protocol/engine.h"

namespace towline::sim {

/// A process's backend: its sessions on the simulated network, which carries the real frames.
class Links final : public Backend {
 public:
  explicit Links(Process& process);

  // For the network.
  protocol::Engine::Contact accept(End& end);
  void open(End& end, protocol::Engine::Contact contact);
  void dial_failed(Duration delay, const std::string& address, const Error& why);
  void read_soon(End& end);

  // For the process.
  void name_ranks();
  void close_all(bool silent);
  std::size_t count() const { return sessions_.size(); }
  /// Whether a session has ended since the last call.
  bool take_loss() { return std::exchange(has_lost_, false); }
  void check_silences() const;

  std::string& outbox(SessionId session, bool /*is_urgent*/) override {
    return sessions_.at(session)->outbox;
  }
  bool has_room(SessionId /*session*/) const override { return !schedule_.one_in(4); }
  void introduce(SessionId session) override;
  Transport transport(SessionId /*session*/) const override { return Transport::kTcp; }
  const std::string& peer_name(SessionId session) const override { return sessions_.at(session)->address; }
  void dial(const std::string& address) override;
  void flush() override;
  void hang_up(SessionId session, const Error& why, bool is_trouble) override;
  void open_lease(protocol::RemoteRequestId lease, const std::shared_ptr<LeasedMemory>& memory,
                  wire::Abilities reader, wire::Grant& grant) override;
  void close_lease(protocol::RemoteRequestId lease) override;
  void fetch(SessionId session, const wire::Grant& grant, const std::shared_ptr<Transfer>& transfer) override;
  bool fall_back(SessionId session, Route route, const Error& why) override;
  void submit(const std::shared_ptr<const CopyJob>& job) override;
  /// It has no GPU.
  void offload(SessionId /*session*/, std::function<void()> /*work*/) override { std::abort(); }

 private:
  void add_session(End& end);
  void read(End& end);
  void receive(const End& end, wire::Message message);
  void check_sent(const End& end, const wire::Message& message);

  Process& process_;
  Schedule& schedule_;
  Network& network_;
  const Duration peer_timeout_;
  bool has_named_ranks_;
  bool has_lost_ = false;
  std::map<SessionId, End*> sessions_;
  SessionId last_session_ = 0;
  std::map<protocol::RemoteRequestId, std::shared_ptr<Loan>> open_loans_;
  /// The process that each operation has asked at each address.
  std::map<std::pair<protocol::OpId, std::string>, std::uint64_t> asked_;
};

}  // namespace towline::sim
