#include "base/credentials.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <limits>

#include "base/safeguard.h"

namespace towline {
namespace {

struct DiagRequest {
  nlmsghdr header;
  inet_diag_req_v2 body;
};

struct DiagAnswer {
  nlmsghdr header;
  inet_diag_msg body;
};

// Returns the interface that a link-local address is bound to, or 0.
std::uint32_t copy_end(const SocketAddress& end, void* host, __be16& port) {
  if (end.storage.ss_family == AF_INET) {
    const auto& four = *reinterpret_cast<const sockaddr_in*>(end.get());
    std::memcpy(host, &four.sin_addr, sizeof four.sin_addr);
    port = four.sin_port;
    return 0;
  }
  const auto& six = *reinterpret_cast<const sockaddr_in6*>(end.get());
  std::memcpy(host, &six.sin6_addr, sizeof six.sin6_addr);
  port = six.sin6_port;
  return six.sin6_scope_id;
}

// Names the socket whose two ends are those of `socket`, swapped.
DiagRequest request_for_peer_of(const Socket& socket) {
  const SocketAddress near = SocketAddress::near_end(socket.fd());
  DiagRequest request{};
  request.header.nlmsg_len = sizeof request;
  request.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  request.header.nlmsg_flags = NLM_F_REQUEST;
  request.body.sdiag_family = static_cast<std::uint8_t>(near.storage.ss_family);
  request.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = request.body.id;
  id.idiag_if = copy_end(SocketAddress::far_end(socket.fd()), id.idiag_src, id.idiag_sport);
  copy_end(near, id.idiag_dst, id.idiag_dport);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  return request;
}

bool is_established(const Socket& socket) {
  tcp_info info{};
  socklen_t length = sizeof info;
  return ::getsockopt(socket.fd(), IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
         info.tcpi_state == TCP_ESTABLISHED;
}

// In a user namespace, all users that it does not map show as one.
bool may_be_unmapped(uid_t user) {
  uid_t overflow = 65534;
  std::ifstream("/proc/sys/kernel/overflowuid") >> overflow;
  if (user != overflow) return false;
  std::uint64_t inside = 0;
  std::uint64_t outside = 0;
  std::uint64_t count = 0;
  std::ifstream("/proc/self/uid_map") >> inside >> outside >> count;
  return count != std::numeric_limits<uid_t>::max();
}

std::string why_other_user(uid_t user) {
  if (user != ::geteuid()) return "run by different users";
  return may_be_unmapped(user) ? "run by users that a user namespace does not tell apart" : "";
}

std::string untold(int problem) {
  if (problem == EMFILE || problem == ENFILE || problem == ENOMEM || problem == ENOBUFS) {
    fail_errno(Code::kUnavailable, "cannot ask the kernel who the peer is", problem);
  }
  return cat("on a kernel that does not say who holds a connection (", errno_text(problem), ")");
}

std::string why_stranger_over_tcp(const Socket& socket) {
  const DiagRequest request = request_for_peer_of(socket);
  const Fd kernel(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  DiagAnswer answer{};
  sockaddr_nl sender{};
  socklen_t length = sizeof sender;
  // The kernel has answered by the time that `send` returns.
  if (!kernel || ::send(kernel.get(), &request, sizeof request, 0) < 0 ||
      ::recvfrom(kernel.get(), &answer, sizeof answer, 0, reinterpret_cast<sockaddr*>(&sender), &length) <
          0) {
    return untold(errno);
  }
  // Where there is no such connection, the kernel gives any socket that listens on its port.
  const bool is_here = sender.nl_pid == 0 && answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
                       answer.body.idiag_state != TCP_LISTEN;
  // A socket that no process holds shows as root's.
  const bool is_held = answer.body.idiag_state == TCP_ESTABLISHED && answer.body.idiag_inode != 0;
  if (TOWLINE_WITHOUT(connection_not_listener_check) ? answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY
                                                     : is_here && is_held)
    return why_other_user(answer.body.idiag_uid);
  if (is_here || !is_established(socket))
    fail(Code::kPeerLost, Reason::kConnectionLost, "the peer closed the connection");
  return "on different hosts or in different network namespaces";
}

}  // namespace

std::string why_stranger(const Socket& socket) {
  if (!socket.is_local()) return why_stranger_over_tcp(socket);
  ucred credentials{};
  socklen_t length = sizeof credentials;
  if (::getsockopt(socket.fd(), SOL_SOCKET, SO_PEERCRED, &credentials, &length) != 0) return untold(errno);
  return why_other_user(credentials.uid);
}

}  // namespace towline
