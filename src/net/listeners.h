#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "base/socket.h"
#include "towline/options.h"

namespace towline::net {

/// A node's port, and the Unix sockets on which peers of the same host find it.
class Listeners {
 public:
  /// Throws kInvalidArgument or kUnavailable.
  Listeners(const Options& options, std::uint64_t incarnation);
  Listeners(const Listeners&) = delete;
  Listeners& operator=(const Listeners&) = delete;
  ~Listeners();

  const std::vector<Socket>& sockets() const { return sockets_; }
  /// What to tell peers.
  const std::string& address() const { return address_; }

 private:
  void listen_on_port(const Options& options);
  void listen_locally(const std::string& folder, const std::string& name);

  std::vector<Socket> sockets_;
  std::string address_;
  std::string socket_path_;
};

/// The incarnations that the Unix sockets of this network namespace and of `socket_dir` are named after.
/// Anybody can make such a socket, and a node that was killed leaves its own in the folder.
std::set<std::uint64_t> find_neighbours(const std::string& socket_dir);

}  // namespace towline::net
