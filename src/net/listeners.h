#pragma once

#include <cstdint>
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

}  // namespace towline::net
