#include "raw_caller.h"

#include <numeric>

#include "protocol/prepared.h"

namespace towline::sim {
namespace {

constexpr std::uint32_t kRegionWords = 64;
constexpr std::uint64_t kMostWords = 4;

}  // namespace

std::vector<std::uint64_t> RawCatalogue::Move::stamps() const {
  std::vector<std::uint64_t> found;
  found.reserve(words.size());
  for (const std::uint32_t word : words) found.push_back(region[word]);
  return found;
}

bool RawCatalogue::Move::has_landed() const {
  std::uint64_t index = 0;
  return std::ranges::all_of(words,
                             [&](std::uint32_t word) { return region[word] == stamp_of(version, index++); });
}

void RawCatalogue::add_host(Catalogue& catalogue) {
  const std::uint64_t version = catalogue.version_of("region", 0);
  hosts.push_back(
      {version,
       {&catalogue.buffer(version, kRegionWords, kWord), &catalogue.buffer(kBlank, kRegionWords, kWord)}});
}

void RawCatalogue::check_ended_writes() const {
  for (const Move& move : moves) {
    require(move.at_its_end.empty() || move.stamps() == move.at_its_end,
            "promise 1: no byte of a write lands after the writer's status");
  }
}

RawCaller::RawCaller(Ledger& ledger, Catalogue& catalogue, RawCatalogue& raw)
    : ledger_(ledger),
      process_(ledger.process()),
      schedule_(process_.schedule()),
      catalogue_(catalogue),
      raw_(raw) {
  process_.observers.emplace_back([this] { take_notes(); });
  expose_region(false);
  expose_region(true);
}

void RawCaller::call_at_random() {
  const std::uint64_t roll = schedule_.below(16);
  if (roll < 13) return transfer(roll < 9);
  roll < 15 ? withdraw_region(schedule_.one_in(2)) : lists_.clear();
}

void RawCaller::expose(const Span& memory, bool is_writable) {
  process_.turn([&] { process_.engine().regions().add({memory.range(), is_writable}); });
}

void RawCaller::expose_region(bool is_writable) {
  const RawCatalogue::Regions& own = raw_.hosts.at(process_.host().index);
  const Buffer& memory = *own.memory.at(is_writable ? 1 : 0);
  if (!is_writable) memory.fill(own.version);
  expose(memory, is_writable);
  is_exposed_.at(is_writable ? 1 : 0) = true;
}

void RawCaller::withdraw(const Span& memory, const std::function<void(const Status&)>& on_status) {
  ledger_.follow({"unregister", 0s, on_status, nullptr, true},
                 process_.turn([&] { return process_.withdraw(memory.address()); }));
}

void RawCaller::withdraw_region(bool is_writable) {
  if (!std::exchange(is_exposed_.at(is_writable ? 1 : 0), false)) return;
  RawCatalogue::Regions& own = raw_.hosts.at(process_.host().index);
  const Buffer& memory = *own.memory.at(is_writable ? 1 : 0);
  own.withdrawn_at = schedule_.now();
  withdraw(memory, [=, this, &memory](const Status& status) {
    if (!status.error && !is_writable) memory.fill(kFree);
    process_.later(schedule_.any_scale(200ms),
                   [=, this, &memory, is_free = !status.error, was = memory.bytes()] {
                     require(!is_free || memory.bytes() == was,
                             "promise 1: no byte lands in a region that has been withdrawn");
                     expose_region(is_writable);
                   });
  });
}

// It has a piece for each word, and for the one past the end.
std::shared_ptr<const PreparedList> RawCaller::prepare(const Span& memory) {
  const auto list = std::make_shared<PreparedList>(PreparedList{++last_list_, {}});
  for (std::uint64_t word = 0; word <= memory.count; ++word)
    list->pieces.push_back({memory.address(word), kWord});
  return {list.get(), [list, &process = process_](const PreparedList* /*same*/) {
            if (process.is_alive())
              process.turn([&] { protocol::prepared::forget(process.state(), list->id); });
          }};
}

// Some reach past the end of the peer's region, or write to the one that is read-only. Null if no word is
// unused.
RawCatalogue::Move* RawCaller::any_move(RawCatalogue::Regions& target, bool is_write) {
  std::vector<std::uint32_t> words(is_write ? schedule_.below(kMostWords + 1)
                                            : 1 + schedule_.below(kMostWords));
  if (target.unused_word + words.size() > kRegionWords) return nullptr;
  const bool is_writable = is_write && !schedule_.one_in(16);
  std::iota(words.begin(), words.end(),
            is_writable ? target.unused_word : schedule_.below(kRegionWords - kMostWords));
  if (is_writable) target.unused_word += words.size();
  if (schedule_.one_in(2)) std::ranges::reverse(words);
  if (!words.empty() && schedule_.one_in(16)) words.back() = kRegionWords;
  const std::uint64_t version = is_write ? catalogue_.version_of("write", 0) : target.version;
  return &raw_.moves.emplace_back(
      RawCatalogue::Move{is_write, *target.memory.at(is_writable ? 1 : 0), words, version});
}

Call RawCaller::call_of(const RawCatalogue::Move& move, const Span& local, const std::string& address,
                        const RawOptions& options) {
  if (move.words.empty())
    return calls::knock(options.note ? protocol::Verb::kNote : protocol::Verb::kProbe, address, options);
  const protocol::Verb verb = move.is_write ? protocol::Verb::kWrite : protocol::Verb::kRead;
  std::vector<std::uint32_t> indices(local.count);
  std::iota(indices.begin(), indices.end(), 0);
  if (schedule_.one_in(2)) {
    std::shared_ptr<const PreparedList>& list = lists_[&move.region];
    if (list) schedule_.saw("a prepared list was used");
    if (!list) list = prepare(move.region);
    return calls::transfer(verb, address, {prepare(local), indices}, {list, move.words}, options);
  }
  std::vector<std::uint64_t> here;
  std::vector<std::uint64_t> there;
  for (const std::uint32_t index : indices) {
    here.push_back(local.address(index));
    there.push_back(move.region.address(move.words[index]));
  }
  return calls::transfer(verb, address, {here, there, std::vector(here.size(), kWord)}, options);
}

// Each exposes memory of its own, which now and then is withdrawn under it.
void RawCaller::transfer(bool is_write) {
  const std::string address = ledger_.any_address();
  const Host& host = process_.network().host_at(address);
  RawCatalogue::Regions& target = raw_.hosts.at(host.index);
  RawCatalogue::Move* move = any_move(target, is_write);
  if (move == nullptr) return;
  Buffer& local =
      catalogue_.buffer(is_write ? move->version : std::uint64_t{kBlank}, move->words.size(), kWord);
  if (local.count > 0) expose(local, !is_write);
  const Duration timeout = ledger_.any_timeout() + 1ns;
  RawOptions options{timeout};
  if (schedule_.one_in(2)) options.note = Note{"move", std::to_string(raw_.moves.size() - 1)};

  const bool is_writable = &move->region == target.memory[1];
  const bool is_allowed =
      move->words.empty() || (is_write == is_writable && move->words.back() < kRegionWords);
  const auto on_status = [=, this, &local, &host, has_note = options.note.has_value(),
                          start = schedule_.now()](const Status& status) {
    move->has_succeeded = !status.error;
    if (is_writable && (!status.error || status.error->code() != Code::kUnfenced))
      move->at_its_end = move->stamps();
    if (status.error) return;
    require(is_allowed, "promise 6: a peer reaches only what is exposed to it");
    require(!is_write || move->has_landed(), "promise 2: a write is done only when it has landed");
    require(!is_write || move->is_noted == has_note, "a write is done only when its note is queued");
    if (!is_write && has_note) expect_note(*move, host, start);
    for (std::uint64_t index = 0; index < local.count && !is_write; ++index)
      require(local[index] == stamp_of(move->version, move->words[index]), "promise 2: done means exact");
  };
  ledger_.start({is_write ? "write" : "read", timeout, on_status, &local},
                call_of(*move, local, address, options));
  if (local.count == 0 || !schedule_.one_in(10)) return;
  process_.later(schedule_.any_scale(100ms), [this, move, &local] {
    withdraw(local, [move](const Status& status) {
      require(status.error || move->has_succeeded.has_value(),
              "promise 1: a withdrawal waits for the users of its region");
    });
  });
}

// It is lost if the lease ends while the reader's word is on its way: with the session, the region or
// max_lease.
void RawCaller::expect_note(const RawCatalogue::Move& read, const Host& source, Time start) {
  process_.later(process_.network().latency() + 1ms, [=, this, &read, &source] {
    const bool may_be_lost = !process_.host().was_calm_with(source, start - 2s) ||
                             raw_.hosts.at(source.index).withdrawn_at >= start ||
                             schedule_.now() - start > source.options.max_lease * 0.99;
    require(read.is_noted || may_be_lost, "the note of a read that is done arrives");
  });
}

// A reader has its status before the source hears of the last byte.
void RawCaller::take_notes() {
  protocol::State& state = process_.state();
  state.note_bytes = 0;
  for (const Note& note : std::exchange(state.notes, {})) {
    RawCatalogue::Move& move = raw_.moves.at(std::stoul(note.text));
    require(!std::exchange(move.is_noted, true), "a note comes once");
    require(move.is_write ? move.has_landed() : move.has_succeeded == true, "a note follows the last byte");
    if (!move.words.empty())
      schedule_.saw(move.is_write ? "a note followed a write" : "a note followed a read");
  }
}

}  // namespace towline::sim
