#pragma once

#include <string>

#include "protocol/ids.h"
#include "towline/options.h"

namespace towline::protocol {

/// Where the protocol leaves its frames. None of these calls does I/O, and each names an open session.
class Outbox {
 public:
  virtual ~Outbox() = default;

  /// Where to append a frame. One that is not urgent may wait a millisecond for another.
  virtual std::string& outbox(SessionId session, bool is_urgent) = 0;
  /// True if the session keeps up well enough to carry a payload inside a message.
  virtual bool has_room(SessionId session) const = 0;
  /// Lets the acceptor of a session that this node has dialled read from this node. May be repeated.
  virtual void introduce(SessionId session) = 0;
  /// The address of the node at the other end, whichever has dialled.
  virtual const std::string& peer_name(SessionId session) const = 0;
  /// Never kAuto.
  virtual Transport transport(SessionId session) const = 0;
};

}  // namespace towline::protocol
