#include "towline/raw.h"

#include "base/address.h"
#include "node/runtime.h"
#include "node/staging.h"

namespace towline {
namespace {

using Numbers = std::span<const std::uint64_t>;

constexpr std::uint64_t kLongestNote = kMiB;
constexpr double kSlowestBytesPerSecond = 1e9;

std::vector<Range> ranges_of(Numbers addresses, Numbers lengths) {
  if (addresses.size() != lengths.size()) {
    fail(Code::kInvalidArgument, "the lists are unequal: ", addresses.size(), " addresses and ",
         lengths.size(), " lengths");
  }
  std::vector<Range> ranges(lengths.size());
  for (std::size_t at = 0; at < ranges.size(); ++at) ranges[at] = {addresses[at], lengths[at]};
  return ranges;
}

// Adjacent pieces merge at each end by themselves, as the two ends share only the order of the bytes.
struct Batch {
  Batch(const std::string& peer, const Pieces& pieces, const RawOptions& options)
      : address(Address::canonical(peer)),
        here(std::make_shared<Layout>(Layout::of_pieces(ranges_of(pieces.here, pieces.lengths)))),
        there(merged(ranges_of(pieces.there, pieces.lengths))),
        timeout(
            to_duration(options.timeout + Seconds(static_cast<double>(here->size()) / kSlowestBytesPerSecond),
                        "timeout")),
        dependency(options.stream ? cuda::StreamDependency({*options.stream}) : cuda::StreamDependency()) {}

  std::string address;
  std::shared_ptr<const Layout> here;
  std::vector<Range> there;
  Duration timeout;
  cuda::StreamDependency dependency;
};

// A write of no bytes.
Op knock(Runtime& runtime, std::string_view verb, const std::string& peer, std::vector<Note> notes,
         Seconds timeout) {
  return runtime.write(verb, std::make_shared<Layout>(),
                       {Address::canonical(peer), to_duration(timeout, "timeout"), {}, std::move(notes)});
}

}  // namespace

void Raw::expose(Numbers addresses, Numbers lengths) const {
  runtime_->usable().expose(inspect(ranges_of(addresses, lengths)));
}

Op Raw::withdraw_async(std::uint64_t address) const { return runtime_->usable().withdraw(address); }

Op Raw::read(const std::string& peer, const Pieces& pieces, const RawOptions& options) const {
  Batch batch(peer, pieces, options);
  if (batch.there.empty()) return knock(runtime_->usable(), "read from", peer, {}, options.timeout);
  return runtime_->usable().read(batch.here,
                                 {.address = std::move(batch.address),
                                  .timeout = std::max(batch.timeout, Duration(1)),
                                  .into_pool = false,
                                  .pieces = std::move(batch.there)},
                                 std::move(batch.dependency));
}

Op Raw::write(const std::string& peer, const Pieces& pieces, const RawOptions& options) const {
  Batch batch(peer, pieces, options);
  return runtime_->usable().write("write to", batch.here,
                                  {std::move(batch.address), batch.timeout, std::move(batch.there)},
                                  std::move(batch.dependency));
}

bool Raw::is_connected(const std::string& peer) const {
  return runtime_->usable().is_connected(Address::canonical(peer));
}

std::uint64_t Raw::probe(const std::string& peer, Seconds timeout, const Interrupt& interrupt) const {
  const Op op = knock(runtime_->usable(), "probe of", peer, {}, timeout);
  await(op, interrupt);
  return Operation::of(op).details().number;
}

Op Raw::send_note(const std::string& peer, Note note, Seconds timeout) const {
  if (note.name.size() + note.text.size() > kLongestNote) {
    fail(Code::kInvalidArgument, "a note has at most ", format_size(kLongestNote));
  }
  return knock(runtime_->usable(), "note to", peer, {std::move(note)}, timeout);
}

std::vector<Note> Raw::take_notes() const { return runtime_->usable().take_notes(); }

}  // namespace towline
