#include "transport/link.h"

namespace towline {

std::string_view Link::route_name(wire::Route route) const {
  switch (route) {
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
  if (grant.route == wire::Route::kLane) {
    lanes_->fetch(grant.request, std::move(transfer));
    return nullptr;
  }
  if (!neighbour_) fail(Code::kRefused, "the peer granted shared memory over TCP");
  return std::make_shared<CopyJob>(neighbour_->job(grant, std::move(transfer)));
}

}  // namespace towline
