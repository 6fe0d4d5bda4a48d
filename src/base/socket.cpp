#include "base/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <array>
#include <cstring>

namespace towline {
namespace {

constexpr std::size_t kMaxFiles = 4;
// The kernel cuts it to net.core.somaxconn. SOMAXCONN is only what the build's headers say, which may be 128.
constexpr int kBacklog = 65535;
constexpr int kRetryMilliseconds = 2;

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

std::string_view cure_for_listening(int problem, const SocketAddress& endpoint) {
  if (endpoint.is_local()) return "";
  if (problem == EADDRINUSE) {
    return endpoint.address().port == 0
               ? "; this host has no free port, so widen net.ipv4.ip_local_port_range or name a port"
               : "; choose another port or a wider range, or port 0 for any free one";
  }
  if (problem == EADDRNOTAVAIL) {
    return "; no interface has that address. If it is that of a NAT or a service, give it as advertise, and "
           "listen on \":port\"";
  }
  return problem == EACCES ? "; choose a port from 1024 up" : "";
}

constexpr std::string_view kCureForNoWay =
    "; if the peer is behind a firewall or NAT, or on several networks, open its port and set its advertise "
    "to "
    "an address that this host reaches";

[[noreturn]] void fail_to_connect(int problem, const SocketAddress& endpoint) {
  const std::string cause = "cannot connect: " + errno_text(problem);
  switch (problem) {
    case ECONNREFUSED:
      throw Socket::NobodyListens(Code::kUnavailable,
                                  cat("nobody listens there (connection refused)",
                                      endpoint.is_local() || endpoint.is_loopback()
                                          ? ""
                                          : "; if the peer runs, check its listen, which is loopback by "
                                            "default, and any port mapping"));
    case ENETUNREACH:
    case EHOSTUNREACH:
    case ETIMEDOUT:
      throw Socket::Unreachable(Code::kUnavailable, cat(cause, kCureForNoWay));
    case ENOENT:
    case ECONNRESET:
    case EPIPE:
      throw Socket::Unreachable(Code::kUnavailable, cause);
    case EADDRNOTAVAIL:
      fail(Code::kUnavailable, cause,
           "; this host has no free port to call from (widen net.ipv4.ip_local_port_range), or no address of "
           "that IP version");
    default:
      fail(Code::kUnavailable, cause);
  }
}

// A Unix socket whose backlog is full turns the caller away, and has no event for when there is room.
int start_connecting(int fd, const SocketAddress& endpoint, const Deadline& patience) {
  while (::connect(fd, endpoint.get(), endpoint.length) != 0) {
    if (errno != EAGAIN || !endpoint.is_local()) return errno;
    if (Clock::now() >= patience.deadline) fail(Code::kTimeout, "the peer does not answer");
    pollfd stop{patience.stop.fd(), POLLIN, 0};
    if (::poll(&stop, 1, kRetryMilliseconds) > 0) fail(Code::kCancelled, "the connection was given up");
  }
  return 0;
}

std::size_t moved(ssize_t result) {
  if (result >= 0) return static_cast<std::size_t>(result);
  if (errno == EAGAIN || errno == EINTR) return 0;
  if (errno == EFAULT) fail(Code::kInvalidArgument, Reason::kMemoryGone, "the memory of a transfer is gone");
  fail_errno(Code::kPeerLost, "the connection broke");
}

msghdr message_of(std::span<iovec> pieces) {
  msghdr message{};
  message.msg_iov = pieces.data();
  message.msg_iovlen = pieces.size();
  return message;
}

}  // namespace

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
    fail(Code::kUnavailable, errno_text(problem), cure_for_listening(problem, endpoint));
  }
  return socket;
}

Socket Socket::connect(const SocketAddress& endpoint, const Deadline& patience) {
  Socket socket = open(endpoint);
  int problem = start_connecting(socket.fd(), endpoint, patience);
  if (problem == EINPROGRESS) {
    if (const Outcome silence = attempt([&] { socket.await_writable(patience); })) {
      fail(silence->code(), silence->what(), silence->code() == Code::kTimeout ? kCureForNoWay : "");
    }
    socklen_t length = sizeof problem;
    ::getsockopt(socket.fd(), SOL_SOCKET, SO_ERROR, &problem, &length);
  }
  // TCP lets a socket connect to itself when it happens to be given the port that it dials.
  if (problem == 0 && !socket.local_ &&
      SocketAddress::near_end(socket.fd()).address().text() == endpoint.address().text()) {
    const linger reset{.l_onoff = 1, .l_linger = 0};
    ::setsockopt(socket.fd(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    problem = ECONNREFUSED;
  }
  if (problem != 0) fail_to_connect(problem, endpoint);
  return socket;
}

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
  FileBuffer buffer{};
  if (!files.empty()) {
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
  FileBuffer buffer{};
  if (files != nullptr) {
    message.msg_control = &buffer;
    message.msg_controllen = sizeof buffer;
  }
  const ssize_t result = ::recvmsg(fd(), &message, MSG_CMSG_CLOEXEC);
  if (result == 0) fail(Code::kPeerLost, "the peer closed the connection");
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

void Socket::send_all(std::string_view bytes, const Deadline& patience, int flags) const {
  while (!bytes.empty()) {
    iovec piece = to_iovec(bytes);
    bytes.remove_prefix(send_some({&piece, 1}, flags));
    if (!bytes.empty()) await_writable(patience);
  }
}

void Socket::receive_all(std::span<char> bytes, const Deadline& patience, std::vector<Fd>* files) const {
  while (!bytes.empty()) {
    iovec piece{bytes.data(), bytes.size()};
    bytes = bytes.subspan(receive_some({&piece, 1}, files));
    if (!bytes.empty()) await_readable(patience);
  }
}

void Socket::push() const { set_option(fd(), IPPROTO_TCP, TCP_NODELAY, 1); }

void Socket::shut_down() const { ::shutdown(fd(), SHUT_RDWR); }

void Socket::await_readable(const Deadline& patience) const { await(POLLIN, patience); }
void Socket::await_writable(const Deadline& patience) const { await(POLLOUT, patience); }

void Socket::await(short events, const Deadline& patience) const {
  std::array<pollfd, 2> watched{{{fd(), events, 0}, {patience.stop.fd(), POLLIN, 0}}};
  while (::poll(watched.data(), watched.size(), milliseconds_until(patience.deadline)) <= 0) {
    if (Clock::now() >= patience.deadline) fail(Code::kTimeout, "the peer does not answer");
  }
  if (watched[1].revents != 0) fail(Code::kCancelled, "the connection was given up");
}

}  // namespace towline
