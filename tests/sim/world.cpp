#include "world.h"

#include "probes.h"

namespace towline::sim {
namespace {

constexpr Duration kLongestPeerTimeout = 800ms;

}  // namespace

World::World(std::uint64_t seed, Sightings& sightings, bool traces)
    : schedule_(seed, sightings, traces), network_(schedule_) {}

// Calls come in bursts, and faults are aimed at the bursts: most of a run's time has nothing in flight.
void World::run() {
  add_hosts();
  Time when{};
  const std::uint64_t fault_odds = 4 + schedule_.below(40);
  const Duration gap = 1ms + schedule_.any_scale(300ms);
  for (std::uint64_t calls = 10 + schedule_.below(70); calls > 0; --calls) {
    schedule_.at(when += schedule_.any_scale(gap), [this] { call(); });
    if (schedule_.one_in(fault_odds)) {
      schedule_.at(when + schedule_.any_scale(4 * network_.latency() + 4ms), [this] { strike(); });
    }
  }
  schedule_.run_until(when + 4 * network_.latency() + 4ms);
  await_rest("all operations end, and all memory returns");

  Time calm{};
  for (Host& host : network_.hosts()) {
    host.process->stall_a_thread(0s);
    calm = std::max({calm, host.troubled_until, std::ranges::max(host.link_troubled_until)});
  }
  schedule_.run_until(calm + 2 * kLongestPeerTimeout);
  for (const Host& reader : network_.hosts())
    probe(program_at(reader)->caller, program_at(schedule_.pick(network_.hosts()))->caller, false);
  const auto fits_in = [](const Host& host) {
    return host.options.pool > 0 && host.options.token == "shared";
  };
  if (schedule_.one_in(4) && std::ranges::all_of(network_.hosts(), fits_in)) {
    for (const Host& host : network_.hosts()) join_a_crowd(program_at(host)->caller);
  }
  await_rest("the last calls end");

  for (const Host& host : network_.hosts()) {
    host.process->close(0s);
    require(host.process == nullptr, "a node at rest closes at once");
  }
  catalogue_.check_free_buffers();
  raw_catalogue_.check_ended_writes();
  take_down();
}

void World::add_hosts() {
  for (std::uint64_t count = 2 + schedule_.below(3); count > 0; --count) {
    Options options;
    options.pool = (schedule_.one_in(12) ? 0 : 3 + schedule_.below(14)) * kPage;
    options.token = schedule_.one_in(30) ? "a stranger's" : "shared";
    options.peer_timeout = kLongestPeerTimeout - schedule_.up_to(500ms);
    if (schedule_.one_in(4)) options.device = "cuda";  // Each slot then has one extent.
    options.checksum = schedule_.one_in(8);
    options.store = schedule_.one_in(6);
    options.max_lease = schedule_.one_in(6) ? 15s : 1500ms;
    options.delivery_ttl = 50ms + schedule_.up_to(1s);
    options.receive_share = schedule_.one_in(2) ? 0.125 : 0.25;
    network_.add_host(options);
    network_.hosts().back().machine = 1 + schedule_.below(6);
    raw_catalogue_.add_host(catalogue_);
  }
  auto& hosts = network_.hosts();
  if (schedule_.one_in(3)) {
    for (Host* rank : {&hosts[0], &hosts[1]}) {
      rank->options.ranks = {hosts[0].address(), hosts[1].address()};
      rank->options.ranks_later = schedule_.one_in(4);
    }
  }
  for (Host& host : hosts) schedule_.one_in(8) ? restart_later(host) : boot(host);
}

void World::boot(Host& host) {
  schedule_.trace(host.address(), " starts");
  const std::uint64_t incarnation = schedule_.below(1000) * 1000 + programs_.size() + 1;
  auto process = std::make_shared<Process>(schedule_, network_, host, incarnation);
  host.process = process.get();
  programs_.emplace_back(std::move(process), catalogue_, raw_catalogue_);
}

World::Program* World::program_at(const Host& host) {
  if (host.process == nullptr || host.process->is_frozen()) return nullptr;
  return &*std::ranges::find(programs_, host.process, [](const Program& one) { return one.process.get(); });
}

void World::call() {
  Program* program = program_at(schedule_.pick(network_.hosts()));
  if (program == nullptr) return;
  const std::uint64_t roll = schedule_.below(100);
  if (roll < 74) return program->caller.call_at_random();
  if (roll < 78) return stream(*program);
  if (roll < 94) return program->raw_caller.call_at_random();
  Program* source = program_at(schedule_.pick(network_.hosts()));
  if (source == nullptr) return;
  roll < 98 ? probe(program->caller, source->caller, schedule_.one_in(5))
            : poll(program->caller, source->caller);
}

// Now and then a reader is missing, or one too many comes.
void World::stream(Program& writer) {
  const std::shared_ptr<Script> script = writer.stream_caller.open();
  for (std::uint64_t left = schedule_.one_in(4) ? schedule_.below(4) : script->readers; left > 0; --left) {
    if (Program* reader = program_at(schedule_.pick(network_.hosts())))
      reader->process->later(schedule_.any_scale(100ms),
                             [reader, script] { reader->stream_caller.follow(script); });
  }
}

void World::strike() {
  Host& host = schedule_.pick(network_.hosts());
  Process* process = host.process;
  if (process == nullptr) return;
  const Duration span = schedule_.one_in(2) ? schedule_.up_to(2s) : schedule_.any_scale(1s);
  const std::uint64_t roll = schedule_.below(100);
  const auto note = [&](std::string_view fault) {
    schedule_.trace(host.address(), " suffers ", fault, " (", format_duration(span), ")");
    schedule_.saw(fault);
  };
  if (roll < 25) {
    note("fault: freeze");
    process->freeze(span);
  } else if (roll < 28) {
    note("fault: freeze of all");
    for (const Host& any : network_.hosts()) {
      if (any.process != nullptr) any.process->freeze(span);
    }
  } else if (roll < 48) {
    note("fault: partition");
    network_.partition(host, schedule_.pick(network_.hosts()), span);
  } else if (roll < 68) {
    note("fault: lost connection");
    network_.sever_any();
  } else if (roll < 78) {
    note("fault: stalled thread");
    process->stall_a_thread(schedule_.one_in(3) ? protocol::kFenceTimeout + 4 * span : span);
  } else if (roll < 92) {
    note("fault: kill");
    process->kill(schedule_.one_in(3));
    restart_later(host);
  } else {
    note("fault: close");
    process->later(0s, [process, span] { process->close(span / 4); });
    restart_later(host);
  }
}

// A host counts as troubled for as long as its process is closing or gone.
void World::restart_later(Host& host) {
  const Duration delay = 1ms + schedule_.any_scale(1s);
  host.trouble(schedule_.now() + delay);
  schedule_.after(delay, [this, &host, leaving = host.process] {
    if (host.process == nullptr) return boot(host);
    if (host.process == leaving) restart_later(host);
  });
}

void World::await_rest(std::string_view rule) {
  const auto is_at_rest = [this](const Host& host) {
    const Program* program = host.troubled_until < schedule_.now() ? program_at(host) : nullptr;
    return program != nullptr && program->ledger.is_empty() && program->process->is_at_rest();
  };
  for (const Time limit = schedule_.now() + 60s; !std::ranges::all_of(network_.hosts(), is_at_rest);) {
    require(schedule_.now() < limit, rule);
    schedule_.run_until(schedule_.now() + 20ms);
  }
}

// Events hold passes and tensors. With them gone, even a process that was killed must be able to let go of
// all.
void World::take_down() {
  schedule_.clear();
  for (Program& program : programs_) {
    program.ledger.clear();
    program.process->bury();
  }
  schedule_.run_until(schedule_.now());
}

}  // namespace towline::sim
