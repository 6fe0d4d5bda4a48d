#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <vector>

#include "base/address.h"
#include "base/error.h"

namespace towline {

/// An address in the kernel's form: IPv4, IPv6 or Unix.
struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = sizeof(sockaddr_storage);

  /// May block on DNS. Never empty; throws kUnavailable.
  static std::vector<SocketAddress> resolve(const Address& address);
  /// Never blocks. Nothing if the host is a name.
  static std::optional<SocketAddress> parse(const Address& address);
  /// The Unix socket `name` in `folder`, or in the abstract namespace if `folder` is empty.
  static SocketAddress local(const std::string& folder, const std::string& name);
  static SocketAddress near_end(int socket);
  static SocketAddress far_end(int socket);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  bool is_local() const { return storage.ss_family == AF_UNIX; }
  /// A Unix socket without a file, whose name anybody can take.
  bool is_abstract() const;
  bool is_loopback() const;
  SocketAddress with_port(std::uint16_t port) const;
  /// The numeric form. Empty for a Unix socket.
  Address address() const;
};

/// For a lookup that no name server has answered. A name that is unknown gets no hint.
Hint hint_for_no_name_server();

/// The address of the interface that has the default route, else of any other that is up, else loopback.
/// IPv4 goes before IPv6. Reads the kernel's tables and sends nothing.
std::string own_host(bool allow_ipv6);

}  // namespace towline
