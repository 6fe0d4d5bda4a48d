#include "base/socket_address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <fstream>
#include <iterator>
#include <memory>
#include <sstream>

namespace towline {
namespace {

SocketAddress copy_of(const sockaddr* address, socklen_t length) {
  SocketAddress endpoint{.length = length};
  std::memcpy(&endpoint.storage, address, length);
  return endpoint;
}

// A table of routes, and its columns.
struct Routes {
  const char* path;
  std::size_t interface;
  std::size_t prefix;
};
constexpr Routes kIpv4Routes{"/proc/net/route", 0, 7};
constexpr Routes kIpv6Routes{"/proc/net/ipv6_route", 9, 1};

// The kernel lists the lowest metric first. Routes that only refuse have no interface of their own.
std::string default_interface(const Routes& routes) {
  std::ifstream table(routes.path);
  for (std::string line; std::getline(table, line);) {
    std::istringstream words(line);
    const std::vector<std::string> row{std::istream_iterator<std::string>(words), {}};
    if (row.size() <= std::max(routes.interface, routes.prefix)) continue;
    const std::string& name = row[routes.interface];
    if (to_integer(row[routes.prefix]) == 0U && name != "lo" && name != "*") return name;
  }
  return {};
}

// Empty only if AI_NUMERICHOST is among the flags, and the host is a name.
std::vector<SocketAddress> look_up(const Address& address, int flags) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICSERV | flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  errno = 0;
  const int status =
      ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (status != 0 && flags == AI_NUMERICHOST) return {};
  // A resolver that cannot open its files may report that the name is unknown.
  if (const int problem = errno; status == EAI_SYSTEM || (status != 0 && problem == EMFILE))
    fail_errno(Code::kUnavailable, "cannot resolve " + quote(address.host), problem);
  if (status != 0)
    fail(Code::kUnavailable, Reason::kNameNotFound, "cannot resolve ", quote(address.host), ": ",
         ::gai_strerror(status), status == EAI_AGAIN ? hint_for_no_name_server() : Hint{});
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  std::vector<SocketAddress> endpoints;
  for (; found != nullptr; found = found->ai_next) {
    endpoints.push_back(copy_of(found->ai_addr, found->ai_addrlen));
  }
  return endpoints;
}

}  // namespace

std::vector<SocketAddress> SocketAddress::resolve(const Address& address) { return look_up(address, 0); }

std::optional<SocketAddress> SocketAddress::parse(const Address& address) {
  const std::vector<SocketAddress> found = look_up(address, AI_NUMERICHOST);
  return found.empty() ? std::nullopt : std::optional(found.front());
}

SocketAddress SocketAddress::local(const std::string& folder, const std::string& name) {
  const std::string path = folder.empty() ? '\0' + name : folder + '/' + name;
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  if (path.size() >= sizeof address.sun_path) {
    fail(Code::kInvalidArgument, Reason::kBadSetting, "socket_dir ", quote(folder),
         " is too long for the path of a Unix socket");
  }
  path.copy(address.sun_path, path.size());
  return copy_of(reinterpret_cast<const sockaddr*>(&address),
                 static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size()));
}

bool SocketAddress::is_abstract() const {
  return is_local() && reinterpret_cast<const sockaddr_un&>(storage).sun_path[0] == '\0';
}

SocketAddress SocketAddress::near_end(int socket) {
  SocketAddress endpoint;
  ::getsockname(socket, reinterpret_cast<sockaddr*>(&endpoint.storage), &endpoint.length);
  return endpoint;
}

SocketAddress SocketAddress::far_end(int socket) {
  SocketAddress endpoint;
  ::getpeername(socket, reinterpret_cast<sockaddr*>(&endpoint.storage), &endpoint.length);
  return endpoint;
}

bool SocketAddress::is_loopback() const {
  const std::string host = address().host;
  return host.starts_with("127.") || host.starts_with("::ffff:127.") || host == "::1";
}

SocketAddress SocketAddress::with_port(std::uint16_t port) const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  SocketAddress moved = *this;
  const std::uint16_t in_network_order = htons(port);
  std::memcpy(reinterpret_cast<char*>(&moved.storage) + offsetof(sockaddr_in, sin_port), &in_network_order,
              sizeof in_network_order);
  return moved;
}

Address SocketAddress::address() const {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (is_local() || ::getnameinfo(get(), length, host.data(), host.size(), port.data(), port.size(),
                                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return {};
  }
  return {host.data(), static_cast<std::uint16_t>(to_integer(port.data()).value_or(0))};
}

Hint hint_for_no_name_server() {
  return hint("check that this host reaches the name servers in its /etc/resolv.conf");
}

std::string own_host(bool allow_ipv6) {
  ifaddrs* interfaces = nullptr;
  if (::getifaddrs(&interfaces) != 0) {
    const Error cause = errno_error(errno);
    fail(Code::kUnavailable, "cannot list the interfaces: ", cause, hint("set advertise"));
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(interfaces, ::freeifaddrs);
  const std::string ipv4_default = default_interface(kIpv4Routes);
  const std::string ipv6_default = default_interface(kIpv6Routes);
  std::string best = allow_ipv6 ? "::1" : "127.0.0.1";
  std::array<bool, 6> best_merits{};
  for (const ifaddrs* entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    const bool ipv4 = entry->ifa_addr->sa_family == AF_INET;
    if (!ipv4 && !(allow_ipv6 && entry->ifa_addr->sa_family == AF_INET6)) continue;
    const std::string host =
        copy_of(entry->ifa_addr, ipv4 ? sizeof(sockaddr_in) : sizeof(sockaddr_in6)).address().host;
    // The weightiest first. Pods of an IPv6 cluster may have a link-local IPv4 address, with a default route
    // that only leads out.
    const std::array merits{!host.starts_with("169.254."),
                            entry->ifa_name == ipv4_default,
                            entry->ifa_name == ipv6_default,
                            (entry->ifa_flags & IFF_RUNNING) != 0,
                            ipv4,
                            true};
    if (merits > best_merits && !host.starts_with("fe80:")) {
      best = host;
      best_merits = merits;
    }
  }
  return best;
}

}  // namespace towline
