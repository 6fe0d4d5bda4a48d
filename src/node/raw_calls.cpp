// The turns that callers take when they work by address.
#include "node/runtime.h"
#include "node/turn.h"

namespace towline {

void Runtime::expose(const std::vector<Region>& regions) {
  std::vector<Anchor> made;
  for (const Region& region : regions)
    made.emplace_back(anchoring_->anchor(region.range, region.device)).is_exposed = true;
  const Turn turn(*this);
  engine_.expose(regions);
  for (Anchor& anchor : made) anchors_.add(std::move(anchor));
}

Op Runtime::withdraw(std::uint64_t address) {
  return begin({"unregister"},
               [&](protocol::OpId op) {
                 // A closed node has stopped everything, unless it was left with a stuck thread that no timer
                 // would report.
                 if (!network_ && !entries_.empty()) engine_.check_open();
                 engine_.withdraw(op, address);
                 retire(anchors_.remove_longest_exposed(address));
               })
      .op;
}

Op Runtime::read(const std::shared_ptr<const Layout>& destination, protocol::Pulls::Request request,
                 cuda::Backlog backlog) {
  return begin(raw_entry("read from", request.address, destination, std::move(backlog)),
               [&](protocol::OpId op) { engine_.read(op, destination, std::move(request)); })
      .op;
}

Op Runtime::write(std::string_view verb, const std::shared_ptr<const Layout>& source,
                  protocol::Writes::Request request, cuda::Backlog backlog) {
  return begin(raw_entry(verb, request.address, source, std::move(backlog)),
               [&](protocol::OpId op) { engine_.write(op, source, std::move(request)); })
      .op;
}

std::vector<Note> Runtime::take_notes() {
  const Turn turn(*this);
  return engine_.take_notes();
}

bool Runtime::is_connected(const std::string& address) {
  const Turn turn(*this);
  return engine_.is_connected(address);
}

Runtime::Entry Runtime::raw_entry(std::string_view verb, const std::string& address,
                                  std::shared_ptr<const Layout> layout, cuda::Backlog backlog) {
  static const auto kNoTensors = std::make_shared<const Manifest>();
  return {.verb = verb,
          .address = address,
          .memory = {kNoTensors, std::move(layout)},
          .is_raw = true,
          .backlog = std::move(backlog)};
}

}  // namespace towline
