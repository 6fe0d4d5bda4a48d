#include "transport/link.h"

namespace towline {

PeerStats Link::stats() const {
  PeerStats stats = peer_;
  if (neighbour_) stats.reason = neighbour_->findings();
  return stats;
}

wire::Route Link::usable(wire::Route route) const {
  const bool given_up = route == wire::Route::kAttach && neighbour_ && !neighbour_->abilities().attach;
  return given_up ? wire::Route::kLane : route;
}

bool Link::fall_back(std::string_view route, const Error& why) {
  if (!neighbour_ || route != "attach" || why.code() != Code::kUnavailable) return false;
  neighbour_->give_up_attach(why);
  return true;
}

std::string_view Link::route_name(wire::Route route) const {
  switch (usable(route)) {
    case wire::Route::kInline:
      return "inline";
    case wire::Route::kMapped:
      return "mapped";
    case wire::Route::kAttach:
      return "attach";
    case wire::Route::kLane:
      break;
  }
  return neighbour_ ? "ring" : "stream";
}

std::shared_ptr<const CopyJob> Link::start(const wire::Grant& grant, std::shared_ptr<Transfer> transfer) {
  if (usable(grant.route) == wire::Route::kLane) {
    lanes_->fetch(grant.request, std::move(transfer));
    return nullptr;
  }
  if (!neighbour_) fail(Code::kRefused, "the peer granted shared memory over TCP");
  return std::make_shared<CopyJob>(neighbour_->job(grant, std::move(transfer)));
}

}  // namespace towline
