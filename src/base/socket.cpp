#include "base/socket.h"

#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <array>
#include <cstring>
#include <limits>

namespace towline {
namespace {

constexpr std::size_t kMaxFiles = 64;
// The kernel cuts it to net.core.somaxconn. SOMAXCONN is only what the build's headers say, which may be 128.
constexpr int kBacklog = 65535;

struct alignas(cmsghdr) FileBuffer {
  std::array<char, CMSG_SPACE(kMaxFiles * sizeof(int))> bytes;
};

void set_option(int fd, int level, int name, int value) {
  ::setsockopt(fd, level, name, &value, sizeof value);
}

// Pacing, which BBR leaves on for the life of a socket, only costs time where there is no network. Reno is
// the one other algorithm that any process may choose, and it must be chosen before the connection opens.
void skip_pacing(int fd) {
  constexpr std::string_view kAlgorithm = "reno";
  ::setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, kAlgorithm.data(), kAlgorithm.size());
}

// Accepted sockets inherit these from their listener.
void tune_tcp(int fd, const SocketAddress& endpoint) {
  // A caller's port is the kernel's choice. With this at both, a node can still listen on it.
  set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  // Data streams carry no heartbeats. Probes keep a NAT from forgetting them while they are idle.
  set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 20);
  set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  if (endpoint.is_loopback()) skip_pacing(fd);
}

Hint hint_for_listening(int problem, const SocketAddress& endpoint) {
  if (endpoint.is_local()) return {};
  if (problem == EADDRINUSE) {
    return hint(endpoint.address().port == 0
                    ? "this host has no free port, so widen net.ipv4.ip_local_port_range or name a port"
                    : "choose another port or a wider range, or port 0 for any free one");
  }
  if (problem == EADDRNOTAVAIL) {
    return hint(
        "no interface has that address. If it is that of a NAT or a service, give it as advertise, and "
        "listen on \":port\"");
  }
  return hint(problem == EACCES ? "choose a port from 1024 up" : "");
}

[[noreturn]] void fail_to_connect(int problem, const SocketAddress& endpoint) {
  const Error cause = make_error(Code::kUnavailable, "cannot connect: ", errno_error(problem));
  switch (problem) {
    case ECONNREFUSED:
      fail(
          Code::kUnavailable, Reason::kNobodyListens, "nobody listens there (connection refused)",
          hint(endpoint.is_local() || endpoint.is_loopback() ? ""
                                                             : "if the peer runs, check its listen, which is "
                                                               "loopback by default, and any port mapping"));
    case ENETUNREACH:
    case EHOSTUNREACH:
    case ETIMEDOUT:
      fail(Code::kUnavailable, Reason::kUnreachable, cause, hint_for_no_way());
    case ENOENT:
    case ECONNRESET:
    case EPIPE:
      fail(Code::kUnavailable, Reason::kUnreachable, cause);
    case EADDRNOTAVAIL:
      fail(Code::kUnavailable, Reason::kOutOfResources, cause,
           hint("this host has no free port to call from (widen net.ipv4.ip_local_port_range), or no address "
                "of "
                "that IP version"));
    default:
      throw Error(cause);
  }
}

std::size_t moved(ssize_t result) {
  if (result >= 0) return static_cast<std::size_t>(result);
  if (errno == EAGAIN || errno == EINTR) return 0;
  if (errno == EFAULT) fail(Code::kInvalidArgument, Reason::kMemoryGone, "the memory of a transfer is gone");
  const Error cause = errno_error(errno);
  fail(Code::kPeerLost, cause.reason() == Reason::kOther ? Reason::kConnectionLost : cause.reason(),
       "the connection broke: ", cause);
}

msghdr message_of(std::span<iovec> pieces) {
  msghdr message{};
  message.msg_iov = pieces.data();
  message.msg_iovlen = pieces.size();
  return message;
}

}  // namespace

Hint hint_for_no_way() {
  return hint(
      "if the peer is behind a firewall or NAT, or on several networks, open its port and set its advertise "
      "to an address that this host reaches");
}

Socket Socket::open(const SocketAddress& endpoint) {
  Fd fd(::socket(endpoint.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd) fail_errno(Code::kUnavailable, "cannot open a socket");
  if (!endpoint.is_local()) tune_tcp(fd.get(), endpoint);
  return {std::move(fd), endpoint.is_local()};
}

Socket Socket::listen(const SocketAddress& endpoint) {
  Socket socket = open(endpoint);
  if (endpoint.storage.ss_family == AF_INET6) set_option(socket.fd(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (::bind(socket.fd(), endpoint.get(), endpoint.length) != 0 || ::listen(socket.fd(), kBacklog) != 0) {
    const int problem = errno;
    fail(Code::kUnavailable, errno_error(problem), hint_for_listening(problem, endpoint));
  }
  return socket;
}

bool Socket::connect(const SocketAddress& endpoint) const {
  int problem = ::connect(fd(), endpoint.get(), endpoint.length) == 0 || errno == EISCONN ? 0 : errno;
  if (problem == EINPROGRESS || problem == EALREADY || (problem == EAGAIN && local_)) return false;
  // TCP lets a socket connect to itself when it happens to be given the port that it dials.
  if (problem == 0 && !local_ &&
      SocketAddress::near_end(fd()).address().text() == endpoint.address().text()) {
    const linger reset{.l_onoff = 1, .l_linger = 0};
    ::setsockopt(fd(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    problem = ECONNREFUSED;
  }
  if (problem != 0) fail_to_connect(problem, endpoint);
  return true;
}

void Socket::limit_segments(int bytes) const { set_option(fd(), IPPROTO_TCP, TCP_MAXSEG, bytes); }

Socket Socket::accept() const {
  Fd accepted(::accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!accepted && errno != EAGAIN && errno != ECONNABORTED) {
    fail_errno(Code::kUnavailable, "cannot accept a connection");
  }
  return {std::move(accepted), local_};
}

pid_t Socket::peer_pid() const {
  ucred credentials{};
  socklen_t length = sizeof credentials;
  return ::getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &credentials, &length) == 0 ? credentials.pid : 0;
}

std::size_t Socket::send_some(std::span<iovec> pieces, int flags, std::span<const int> files) const {
  msghdr message = message_of(pieces);
  FileBuffer buffer;
  if (!files.empty()) {
    buffer = {};
    message.msg_control = &buffer;
    message.msg_controllen = CMSG_SPACE(files.size_bytes());
    auto* header = reinterpret_cast<cmsghdr*>(&buffer);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(files.size_bytes());
    std::memcpy(CMSG_DATA(header), files.data(), files.size_bytes());
  }
  return moved(::sendmsg(fd(), &message, flags | MSG_NOSIGNAL));
}

std::size_t Socket::receive_some(std::span<iovec> pieces, std::vector<Fd>* files) const {
  msghdr message = message_of(pieces);
  FileBuffer buffer;
  if (files != nullptr) {
    message.msg_control = &buffer;
    message.msg_controllen = sizeof buffer;
  }
  const ssize_t result = ::recvmsg(fd(), &message, MSG_CMSG_CLOEXEC);
  if (result == 0) fail(Code::kPeerLost, Reason::kConnectionLost, "the peer closed the connection");
  const cmsghdr* header = result > 0 && files != nullptr ? CMSG_FIRSTHDR(&message) : nullptr;
  if (header != nullptr && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; at < header->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(header) + at, sizeof number);
      files->emplace_back(number);
    }
  }
  if (result > 0 && files != nullptr && (message.msg_flags & MSG_CTRUNC) != 0) files->emplace_back();
  return moved(result);
}

std::size_t Socket::send_room() const {
  std::array<std::uint32_t, SK_MEMINFO_VARS> memory{};
  socklen_t length = sizeof memory;
  if (::getsockopt(fd(), SOL_SOCKET, SO_MEMINFO, memory.data(), &length) != 0)
    return std::numeric_limits<std::uint32_t>::max();
  return memory[SK_MEMINFO_SNDBUF] - std::min(memory[SK_MEMINFO_SNDBUF], memory[SK_MEMINFO_WMEM_QUEUED]);
}

void Socket::push() const { set_option(fd(), IPPROTO_TCP, TCP_NODELAY, 1); }

void Socket::shut_down() const { ::shutdown(fd(), SHUT_RDWR); }

}  // namespace towline
