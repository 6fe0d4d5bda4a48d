#include "net/listeners.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/crypto.h"
#include "base/options.h"
#include "wire/messages.h"

namespace towline::net {
namespace {

Address setting(std::string_view name, const std::string& text) {
  try {
    return Address::of_self(text);
  } catch (const Error& error) {
    fail(error.code(), Reason::kBadSetting, name, ": ", error);
  }
}

// Starts at random, so that a restarted process seldom gets the port that its peers remember.
Socket listen_in_range(const SocketAddress& endpoint, const Address& range) {
  const std::uint64_t count = range.more_ports + 1U;
  const std::uint64_t start = random_id() % count;
  for (std::uint64_t tried = 1;; ++tried) {
    try {
      return Socket::listen(
          endpoint.with_port(static_cast<std::uint16_t>(range.port + (start + tried) % count)));
    } catch (const Error&) {
      if (tried == count) throw;
    }
  }
}

bool is_ipv6(const std::string& host) { return host.find(':') != std::string::npos; }

// What `advertise` says of the host, or else "0.0.0.0".
std::string advertised_host(const Options& options) {
  const bool names_one = !options.advertise.empty() && !to_integer(options.advertise);
  return names_one ? setting("advertise", options.advertise).host : "0.0.0.0";
}

// A `listen` that names no host means IPv4, unless peers will come by IPv6.
Address listened_on(const Options& options) {
  Address listen = setting("listen", options.listen);
  if (listen.host != "0.0.0.0") return listen;
  std::string own;
  attempt([&] { own = own_host(true); });
  const std::string told = advertised_host(options);
  if (options.listen.find(listen.host) == std::string::npos) {
    if (is_ipv6(told) || (is_ipv6(own) && own != "::1")) listen.host = "::";
  } else if (is_ipv6(own) && own != "::1" && told == listen.host && options.log) {
    options.log(LogLevel::kWarning,
                cat("listen is ", listen.text(), ", which is IPv4 only, but this host's address is ", own,
                    "; set listen to \":", listen.port, "\", which includes it"));
  }
  return listen;
}

bool means_loopback(const std::string& host) {
  const std::string name = fold(host);
  const bool is_number = is_ipv6(name) || name.find_first_not_of("0123456789.") == std::string::npos;
  return is_number || name.find("localhost") != std::string::npos || name == "ip6-loopback";
}

// Debian and Ubuntu resolve a host's own name to loopback, while its peers get one of its real addresses.
std::vector<SocketAddress> endpoints_for(const Address& listen) {
  std::vector<SocketAddress> endpoints = SocketAddress::resolve(listen);
  if (means_loopback(listen.host) || !endpoints.front().is_loopback()) return endpoints;
  return {SocketAddress::resolve({"::", listen.port}).front(),
          SocketAddress::resolve({"0.0.0.0", listen.port}).front()};
}

// `bound` is numeric. A name given to `listen` is kept, as it may be how peers know the host.
std::string advertised(const Options& options, const Address& listen, const Address& bound) {
  Address address{listen.host, bound.port};
  if (!options.advertise.empty()) {
    const Address given = setting("advertise", options.advertise);
    if (given.more_ports != 0)
      fail(Code::kInvalidArgument, Reason::kBadSetting, "advertise takes one port, not a range");
    if (!given.is_wildcard() && !to_integer(options.advertise)) address.host = given.host;
    if (given.port != 0) address.port = given.port;
  }
  if (address.is_wildcard()) address.host = own_host(bound.host == "::");
  return address.text();
}

}  // namespace

Listeners::Listeners(const Options& options, std::uint64_t incarnation) {
  listen_on_port(options);
  // Also without shared memory, as the abstract socket is how `towline top` finds the node.
  listen_locally(allows_shm(options) ? options.socket_dir : "", wire::socket_name(incarnation));
}

Listeners::~Listeners() {
  if (!socket_path_.empty()) ::unlink(socket_path_.c_str());
}

void Listeners::listen_on_port(const Options& options) {
  const Address listen = listened_on(options);
  Outcome problem;
  for (const SocketAddress& endpoint : endpoints_for(listen)) {
    problem = attempt([&] { sockets_.push_back(listen_in_range(endpoint, listen)); });
    if (!problem) break;
  }
  if (problem) fail(Code::kUnavailable, "cannot listen on ", listen.text(), ": ", *problem);
  const SocketAddress bound = SocketAddress::near_end(sockets_.front().fd());
  address_ = advertised(options, listen, bound.address());
  if (!bound.is_loopback() && admits_by_user(options) && options.log) {
    options.log(LogLevel::kWarning,
                cat(address_,
                    " has no token, so it refuses other hosts and other users; if it is to serve "
                    "them, set the same TOWLINE_TOKEN on all nodes"));
  }
}

void Listeners::listen_locally(const std::string& folder, const std::string& name) {
  // A sandbox may forbid abstract sockets. Peers then use the folder, or TCP.
  attempt([&] { sockets_.push_back(Socket::listen(SocketAddress::local("", name))); });
  if (!folder.empty()) {
    const SocketAddress endpoint = SocketAddress::local(folder, name);
    if (const Outcome problem = attempt([&] { sockets_.push_back(Socket::listen(endpoint)); })) {
      fail(Code::kUnavailable, "cannot create a socket in socket_dir ", quote(folder), ": ", *problem);
    }
    socket_path_ = folder + '/' + name;
    // Pods often run as different users. The handshake decides who gets in.
    ::chmod(socket_path_.c_str(), 0666);
  }
}

std::set<std::uint64_t> find_neighbours(const std::string& socket_dir) {
  std::set<std::uint64_t> found;
  const auto add = [&](std::string_view name) {
    const auto incarnation = to_integer(name.substr(name.rfind('-') + 1), 16);
    if (incarnation && name == wire::socket_name(*incarnation)) found.insert(*incarnation);
  };
  std::ifstream table("/proc/net/unix");
  if (!table) fail_errno(Code::kUnavailable, "cannot read /proc/net/unix");
  // The last column has a socket's name, with "@" before an abstract one.
  for (std::string line; std::getline(table, line);) {
    if (const std::size_t at = line.find(" @"); at != std::string::npos) add(line.substr(at + 2));
  }
  std::error_code problem;
  for (std::filesystem::directory_iterator file(socket_dir, problem); !problem && file != end(file);
       file.increment(problem))
    add(file->path().filename().string());
  return found;
}

}  // namespace towline::net
