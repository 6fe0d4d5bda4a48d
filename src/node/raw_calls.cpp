// The turns that callers take when they work by address.
#include "node/runtime.h"
#include "node/turn.h"

namespace towline {

void Runtime::expose(const std::vector<Region>& regions) {
  std::vector<MemoryRegion> made;
  made.reserve(regions.size());
  for (const Region& region : regions) made.push_back({region.range, region.writable, region.device});
  made = registrar_->prepare(std::move(made));
  const Turn turn(*this);
  engine_.expose(std::move(made));
}

Op Runtime::withdraw(std::uint64_t address) {
  return begin({"unregister"},
               [&](protocol::OpId op) {
                 // A closed node has stopped everything, unless it was left with a stuck thread that no timer
                 // would report.
                 if (!network_ && !entries_.empty()) engine_.check_open();
                 retire(engine_.withdraw(op, address));
               })
      .op;
}

Op Runtime::read(const std::shared_ptr<const Layout>& destination, protocol::Pulls::Request request,
                 cuda::StreamDependency dependency) {
  return begin(raw_entry("read from", request.address, destination, std::move(dependency)),
               [&](protocol::OpId op) { engine_.read(op, destination, std::move(request)); })
      .op;
}

Op Runtime::write(std::string_view verb, const std::shared_ptr<const Layout>& source,
                  protocol::Writes::Request request, cuda::StreamDependency dependency) {
  return begin(raw_entry(verb, request.address, source, std::move(dependency)),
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

std::shared_ptr<const Layout> Runtime::located(std::shared_ptr<const Layout> pieces) {
  std::optional<Layout> marked = engine_.regions().located(*pieces);
  return marked ? std::make_shared<Layout>(std::move(*marked)) : std::move(pieces);
}

Runtime::Entry Runtime::raw_entry(std::string_view verb, const std::string& address,
                                  std::shared_ptr<const Layout> layout, cuda::StreamDependency dependency) {
  static const auto kNoTensors = std::make_shared<const Manifest>();
  return {.verb = verb,
          .address = address,
          .memory = {kNoTensors, std::move(layout)},
          .is_raw = true,
          .dependency = std::move(dependency)};
}

}  // namespace towline
