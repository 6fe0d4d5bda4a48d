// What callers ask of the engine when they work by address.
#include "protocol/engine.h"

namespace towline::protocol {

void Engine::expose(std::vector<MemoryRegion>&& regions) {
  check_open();
  for (MemoryRegion& region : regions) regions_.table().add(std::move(region));
}

MemoryRegion Engine::withdraw(OpId op, std::uint64_t address) {
  MemoryRegion removed = regions_.table().remove_exposed(address);
  const Error why =
      make_error(Code::kExpired, "the region at ", hex(address), " was unregistered in mid-transfer");
  for (const OpId user : regions_.withdraw(op, removed.addresses)) cancel(user, why);
  return removed;
}

void Engine::read(OpId op, std::shared_ptr<const Layout> destination, Pulls::Request request) {
  check_room();
  regions_.use(op, std::move(destination), Right::kWrite, "this process");
  tags_.add(op, request.tag);
  pulls_.get(op, std::move(request));
}

void Engine::write(OpId op, std::shared_ptr<const Layout> source, Writes::Request request) {
  check_room();
  regions_.use(op, std::move(source), Right::kRead, "this process");
  tags_.add(op, {});
  writes_.write(op, std::move(request));
}

}  // namespace towline::protocol
