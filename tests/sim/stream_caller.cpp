#include "stream_caller.h"

#include "protocol/follows.h"
#include "protocol/streams.h"

namespace towline::sim {
namespace {

// A stream lasts as long as its callers go on.
constexpr Duration kLongestStream = 100s;
constexpr unsigned kMostFailedReads = 4;

}  // namespace

std::shared_ptr<Script> StreamCaller::open() {
  const std::string key = cat("stream ", catalogue_.version_of("a stream", 0));
  const auto script = std::make_shared<Script>(
      Script{process_.host().address(), key, 1 + schedule_.below(2), schedule_.below(kMostPages)});
  const auto on_status = [script](const Status& status) {
    const auto has_all = [&](std::size_t place) { return script->next(place) == script->writes.size(); };
    // A chunk that was given back has been read as far as the writer can know.
    const auto is_close = [&](std::size_t place) {
      return has_all(place) || has_all(script->next(place) + 1);
    };
    require(status.error ||
                (script->is_closed &&
                 std::cmp_greater_equal(std::ranges::count_if(script->places, is_close), script->readers)),
            "promise 2: a stream is done only when all have read all");
  };
  const StreamOptions options{static_cast<std::int64_t>(script->readers), 1 + schedule_.below(6 * kPage),
                              1s + ledger_.any_timeout()};
  const OpId id = ledger_.start({"stream", kLongestStream, on_status}, calls::stream(key, options));
  write(script, id, schedule_.below(7));
  return script;
}

// Some writers wait for each write, and some go on at once.
void StreamCaller::write(const std::shared_ptr<Script>& script, OpId stream, std::uint64_t left) {
  if (ledger_.find(stream) == nullptr) return;
  if (left == 0) {
    script->is_closed = true;
    return process_.turn([&] { protocol::streams::close(process_.state(), stream); });
  }
  const auto go_on = [=, this] {
    process_.later(schedule_.any_scale(20ms), [=, this] { write(script, stream, left - 1); });
  };
  const std::uint64_t pages = schedule_.one_in(6) ? schedule_.below(kMostPages) : script->pages;
  const std::uint64_t version = catalogue_.version_of(script->key, pages);
  Buffer& buffer = catalogue_.buffer(version, pages);
  const Item chunk{{buffer.tensor()}, std::to_string(version)};
  script->writes.push_back({version});
  const auto manifest = std::make_shared<Manifest>(Manifest::of(chunk.tensors, chunk.metadata));
  std::string payload = buffer.bytes();
  if (schedule_.one_in(2) && process_.turn([&] {
        return protocol::streams::try_append(process_.state(), stream, manifest, payload);
      }))
    return go_on();
  const WriteOptions options{schedule_.one_in(2), ledger_.any_timeout()};
  const bool waits = options.copy && schedule_.one_in(2);
  const auto on_status = [=, number = script->writes.size()](const Status& status) {
    script->writes[number - 1].is_void =
        status.error && script->next(number) == script->writes.size() && !script->is_closed;
    if (waits) go_on();
  };
  const Duration allowed = options.copy ? to_duration(options.timeout, "") : kLongestStream;
  ledger_.start({"append", allowed, on_status, &buffer}, calls::append(stream, script->key, chunk, options));
  if (!waits) go_on();
}

void StreamCaller::follow(const std::shared_ptr<Script>& script) {
  const OpId id = ledger_.start({"follow", kLongestStream}, calls::follow(script->address, script->key, ""));
  read(script, id, script->places.emplace_back(), 0);
}

void StreamCaller::read(const std::shared_ptr<Script>& script, OpId follow, std::size_t& place,
                        unsigned failures) {
  if (failures == kMostFailedReads || schedule_.one_in(40))
    return process_.run([&] { process_.cancel(follow); });
  const auto go_on = [=, this, &place](unsigned failed) {
    process_.later(schedule_.any_scale(20ms), [=, this, &place] { read(script, follow, place, failed); });
  };
  if (schedule_.one_in(2)) {
    if (const auto taken =
            process_.turn([&] { return protocol::follows::try_read(process_.state(), follow); })) {
      check_chunk(*script, place, {taken->tensors, taken->manifest->metadata});
      schedule_.saw("a chunk was read without an operation");
      return go_on(failures);
    }
  }
  const Duration timeout = ledger_.any_timeout();
  ReadOptions options{timeout};
  Buffer* out = schedule_.one_in(2) ? &catalogue_.buffer(kBlank, script->pages) : nullptr;
  if (out != nullptr) options.out = {out->tensor()};
  const auto on_status = [=, this, &place](const Status& status) {
    if (status.error && status.error->reason() == Reason::kStreamEnded) {
      require(script->is_closed && script->next(place) == script->writes.size(),
              "promise 2: a stream ends after its last chunk");
      schedule_.saw("a stream was read to its end");
      return go_on(kMostFailedReads);
    }
    if (status.error) return go_on(failures + 1);
    const std::size_t before = place;
    check_chunk(*script, place, status.item);
    if (schedule_.one_in(6)) {
      place = before;
      Completion::of(*status.op).give_back();
      schedule_.saw("a chunk was given back");
    }
    go_on(failures);
  };
  const Duration allowed = timeout == 0s ? process_.state().max_lease : timeout + protocol::kFenceTimeout;
  ledger_.start({"next", allowed, on_status, out},
                calls::next(follow, script->address, script->key, options));
}

// A write that lends its memory may fail after a reader has had it.
void StreamCaller::check_chunk(const Script& script, std::size_t& place, const Item& chunk) {
  const std::uint64_t version = to_integer(chunk.metadata).value_or(kBlank);
  while (place < script.writes.size() && script.writes[place].is_void &&
         script.writes[place].version != version)
    ++place;
  require(place < script.writes.size() && script.writes[place].version == version,
          "promise 2: chunks come in order, once each");
  ++place;
  require(Span::of(chunk).count == catalogue_.versions.at(version).pages && Span::of(chunk).holds(version),
          "promise 2: done means exact");
}

}  // namespace towline::sim
