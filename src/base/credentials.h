// Who is at the other end of a connection, as the kernel tells.
#pragma once

#include <string>

#include "base/socket.h"

namespace towline {

/// Empty if both ends belong to one user on one host. Otherwise it says what the two are, such as "run by
/// different users". Over TCP, the other end must have been accepted. Throws kPeerLost if it has
/// closed, and kUnavailable for want of a descriptor.
std::string why_stranger(const Socket& socket);

}  // namespace towline
