#pragma once

#include <deque>

#include "schedule.h"
#include "transport/backend.h"

namespace towline::sim {

class Process;

/// A machine, whose addresses outlive its processes.
struct Host {
  std::size_t index = 0;
  Options options{};
  /// Hosts that have the same count as neighbours.
  std::uint64_t machine = 0;
  /// Null while it is down.
  Process* process = nullptr;
  /// The end of the latest fault here, and of the latest on the link to each other host.
  Time troubled_until = Time::min();
  std::vector<Time> link_troubled_until{};
  std::vector<Time> cut_off_until{};

  /// It answers under two names.
  std::string address(bool alias = false) const {
    return "h" + std::to_string(index) + (alias ? ":2" : ":1");
  }
  void trouble(Time until) { troubled_until = std::max(troubled_until, until); }
  bool was_calm_with(const Host& other, Time since) const {
    return std::max({troubled_until, other.troubled_until, link_troubled_until[other.index]}) < since;
  }
};

/// Memory that a source has opened to one reader.
struct Loan {
  std::shared_ptr<LeasedMemory> memory;
  /// No fault of a device is aimed at it.
  bool is_spared = false;
  /// It is of a push that is passed on, whose bytes count only once all are ready.
  bool is_relayed = false;
  /// As the lease's word.
  bool is_open = true;
};

/// One end of a connection, which keeps the order of its frames.
struct End {
  Process* process = nullptr;
  End* far = nullptr;
  Time dialled_at{};
  /// What was dialled. Empty at the acceptor.
  std::string address{};
  /// Zero before the handshake has ended, and after a hang-up.
  protocol::SessionId session = 0;
  bool is_closed = false;
  /// Nothing more that is sent to this end arrives.
  bool is_deaf = false;
  /// Frames on their way here, of which the first `arrived` can be read. An empty one ends the stream.
  std::deque<std::string> inbox{};
  std::size_t arrived = 0;
  Time last_arrival{};
  /// On the clock of its process.
  Time heard{};
  std::string outbox{};
  bool has_introduced = false;
  /// They stay once they are closed, as a reader may still come for the pages.
  std::map<wire::RequestId, std::shared_ptr<Loan>> loans{};
};

/// Hosts and the connections between them.
class Network {
 public:
  explicit Network(Schedule& schedule) : schedule_(schedule), latency_(20us + schedule.any_scale(20ms)) {}

  Host& add_host(const Options& options);
  std::deque<Host>& hosts() { return hosts_; }
  Host& host_at(const std::string& address) { return hosts_.at(std::stoul(address.substr(1))); }
  /// The longest that a frame takes on a sound link.
  Duration latency() const { return latency_; }

  void dial(Process& dialer, const std::string& address);
  void send(End& from, std::string frame);
  /// Runs `event` at the far end, as if it had come on a data connection.
  void carry(const End& from, std::function<void()> event);
  /// Unless it is `silent`, the far end reads the end of the stream.
  void close(End& end, bool silent);

  /// Holds all that passes between two hosts.
  void partition(Host& one, Host& other, Duration span);
  /// Loses a connection and what is in it. Each end may or may not be told.
  void sever_any();

 private:
  Time arrival(const Host& from, const Host& to);
  void greet(Process& dialer, Process& acceptor, const std::string& address, Time dialled_at);
  void disturb(Host& one, Host& other, Time until);

  Schedule& schedule_;
  Duration latency_;
  std::deque<Host> hosts_;
  std::deque<End> ends_;
};

}  // namespace towline::sim
