#include "wire/frame.h"

#include "memory/copy.h"

#include <bit>
#include <cstring>
#include <map>
#include <type_traits>

#include "base/error.h"
#include "memory/tensor.h"
#include "towline/options.h"

namespace towline::wire {
namespace {

static_assert(std::endian::native == std::endian::little,
              "integers and payloads travel as they lie in memory");

template <class T>
auto fields(T& value) -> decltype(value.fields()) {
  return value.fields();
}
auto fields(DType& value) { return std::tie(value.code, value.bits); }
auto fields(TensorSpec& value) { return std::tie(value.name, value.dtype, value.shape); }
auto fields(Manifest& value) { return std::tie(value.tensors, value.metadata, value.ties); }
auto fields(Axis& value) { return std::tie(value.count, value.stride, value.list); }
auto fields(Index& value) { return std::tie(value.kind, value.start, value.stop, value.step, value.list); }
auto fields(Part& value) { return std::tie(value.path, value.select); }
auto fields(Segment& value) { return std::tie(value.base, value.run, value.axes); }
auto fields(Range& value) { return std::tie(value.offset, value.length); }
auto fields(Stretches::Stretch& value) { return std::tie(value.end, value.reach); }
auto fields(Note& value) { return std::tie(value.name, value.text); }

template <class T>
concept HasExtras = requires(T value) { value.extras(); };

template <class T>
constexpr std::size_t kMostElements = std::is_arithmetic_v<T>                                  ? kMaxPositions
                                      : std::is_same_v<T, Range> || std::is_same_v<T, Segment> ? kMaxPieces
                                                                                               : kMaxTensors;

// A list of these lies in a frame as it does in memory.
template <class T>
constexpr bool kIsPlain = std::is_arithmetic_v<T> || std::is_same_v<T, Range>;
static_assert(sizeof(Range) == 2 * sizeof(std::uint64_t));

// Each tensor may have pages, and a selection's list. A list takes far more room in memory than in a frame.
constexpr std::size_t kMostLists = 2 * kMaxTensors;

constexpr std::size_t kLongestError = 1000;

[[noreturn]] void refuse_frame(std::string_view why) { malformed("a frame is malformed: ", why); }

class Writer {
 public:
  explicit Writer(std::string& out) : out_(out) {}

  template <class T>
  void write(T& value) {
    if constexpr (std::is_scalar_v<T>) {
      out_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      std::apply([this](auto&... field) { (this->write(field), ...); }, fields(value));
      if constexpr (HasExtras<T>)
        std::apply([this](auto&... field) { (this->write(field), ...); }, value.extras());
    }
  }

  void write(Payload& payload) {
    const std::size_t size = payload.source != nullptr ? payload.source->size() : payload.bytes.size();
    write_count(size);
    if (payload.source == nullptr) return void(out_ += payload.bytes);
    out_.resize(out_.size() + size);
    if (size > 0) gather(*payload.source, {0, size}, out_.data() + out_.size() - size);
  }

  // Writing changes nothing, but it shares each record's list of fields with reading.
  void write(std::shared_ptr<const Manifest>& manifest) {
    out_ += manifest ? '\1' : '\0';
    if (manifest) write(const_cast<Manifest&>(*manifest));
  }

  void write(Pieces& pieces) {
    if (pieces.source != nullptr) return write(const_cast<Pieces&>(*pieces.source));
    pieces.layout.size() > 0 ? write_plain(pieces.layout.extents()) : write(pieces.ranges);
    write(pieces.list);
    write(pieces.indices);
    write(pieces.pages);
  }

  void write(Layout& layout) {
    write_count(layout.extents().size());
    layout.for_each_segment([this](const Segment& segment) { write(const_cast<Segment&>(segment)); });
  }

  void write(Outcome& error) {
    out_ += static_cast<char>(error ? error->code() : Code{});
    if (!error) return;
    out_ += static_cast<char>(error->reason());
    for (std::string text : {std::string(error->what()), error->hint()}) write(text);
  }

  void write(Gid& gid) { out_.append(gid.begin(), gid.end()); }

  void write(std::string& text) {
    write_count(text.size());
    out_ += text;
  }

  template <class T>
  void write(std::vector<T>& list) {
    if constexpr (kIsPlain<T>) {
      write_plain<T>(list);
    } else {
      write_count(list.size());
      for (T& element : list) write(element);
    }
  }

  // A list's number, from 1; and with its first use, the list.
  void write(std::shared_ptr<const Positions>& list) {
    if (!list) return write_count(0);
    const auto [known, is_new] = lists_.try_emplace(list.get(), lists_.size() + 1);
    write_count(known->second);
    if (is_new) write_plain<std::uint32_t>(list->values);
  }

 private:
  template <class T>
  void write_plain(std::span<const T> list) {
    constexpr std::size_t kLaterFields = 64;  // Or a few more bytes would copy all of a long list.
    out_.reserve(out_.size() + list.size_bytes() + kLaterFields);
    write_count(list.size());
    out_.append(reinterpret_cast<const char*>(list.data()), list.size_bytes());
  }

  void write_count(std::size_t size) {
    auto count = static_cast<std::uint32_t>(size);
    write(count);
  }

  std::string& out_;
  std::map<const Positions*, std::size_t> lists_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  template <class T>
  T read() {
    T value{};
    read(value);
    return value;
  }

  template <class T>
  void read(T& value) {
    if constexpr (std::is_arithmetic_v<T>) {
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    } else {
      std::apply([this](auto&... field) { (this->read(field), ...); }, fields(value));
      if constexpr (HasExtras<T>) {
        std::apply([this](auto&... field) { (this->read_if_present(field), ...); }, value.extras());
      }
    }
  }

  void read(Gid& gid) { take(gid.size()).copy(reinterpret_cast<char*>(gid.data()), gid.size()); }
  void read(bool& flag) { flag = read<std::uint8_t>() != 0; }
  void read(Reason& reason) { reason = static_cast<Reason>(read<std::uint8_t>()); }
  void read(Fallback& fallback) { fallback = static_cast<Fallback>(read<std::uint8_t>()); }
  void read(Index::Kind& kind) { kind = read_enum(Index::Kind::kSlice, Index::Kind::kEllipsis); }
  void read(Answer& answer) { answer = read_enum(Answer::kLeaseEnded, Answer::kUnreadable); }
  void read(Step& step) { step = read_enum(Step::kWaiting, Step::kFailed); }
  void read(Verdict& verdict) { verdict = read_enum(Verdict::kDelivered, Verdict::kFailed); }
  void read(Event::Kind& kind) { kind = read_enum(Event::Kind::kReady, Event::Kind::kEvicted); }
  void read(Reach& reach) { reach = read_enum(Reach::kDirect, Reach::kOnHost); }
  void read(Purpose& purpose) { purpose = read_enum(Purpose::kStream, Purpose::kGpu); }
  void read(Want& want) { want = read_enum(Want::kItem, Want::kChunk); }
  void read(Route& route) { route = read_enum(Route::kInline, Route::kRdma); }
  // A peer must not be able to say that a buffer is unfenced, or that an ended operation goes on. A later
  // release may have more codes, whose reasons are still worth reading.
  void read(Code& code) {
    code = static_cast<Code>(read<std::uint8_t>());
    if (code < Code::kTimeout || code == Code::kUnfenced || code == Code::kPending)
      refuse_frame("a code is unknown");
    if (code > Code::kCorrupt) code = Code::kUnavailable;
  }
  void read(Outcome& error) {
    if (bytes_.starts_with('\0')) return void(take(1));
    const auto code = read<Code>();
    const auto reason = static_cast<Reason>(read<std::uint8_t>());
    std::string message = printable(read<std::string>(), kLongestError);
    error = Error({std::move(message), reason, {}, printable(read<std::string>())}, code);
  }

  void read(std::shared_ptr<const Manifest>& manifest) {
    if (!read<bool>()) return;
    auto made = std::make_shared<Manifest>();
    read(*made);
    manifest = std::move(made);
  }

  // Ranges that may make no layout are left for the protocol to refuse.
  void read(Pieces& pieces) {
    constexpr std::size_t kMany = 256;
    std::apply([this](auto&... field) { (this->read(field), ...); }, pieces.fields());
    const auto is_sound = [](Range piece) {
      return piece.length > 0 && piece.length <= kMaxBytes / kMaxPieces && piece.end() > piece.offset;
    };
    if (pieces.ranges.size() >= kMany && std::ranges::all_of(pieces.ranges, is_sound))
      pieces.layout = Layout::of_pieces(std::exchange(pieces.ranges, {}));
  }

  void read(Layout& layout) {
    auto segments = read<std::vector<Segment>>();
    if (segments.empty()) return;
    const Outcome problem = attempt([&] { layout = Layout(std::move(segments)); });
    if (problem && problem->code() == Code::kInvalidArgument) refuse_frame(problem->what());
    if (problem) throw Error(*problem);
  }

  void read(Payload& payload) { payload.bytes = take(read<std::uint32_t>()); }
  void read(std::string& text) { text = take(read<std::uint32_t>()); }

  // Grows with the bytes that are there, not with the count that is claimed.
  template <class T>
  void read(std::vector<T>& list) {
    const auto count = read<std::uint32_t>();
    if (count > kMostElements<T>)
      refuse_frame(cat("a list has ", count, " elements; the limit is ", kMostElements<T>));
    if constexpr (kIsPlain<T>) {
      const std::string_view bytes = take(count * sizeof(T));
      list.resize(count);
      bytes.copy(reinterpret_cast<char*>(list.data()), bytes.size());
    } else {
      while (list.size() < count) list.push_back(read<T>());
    }
  }

  void read(std::shared_ptr<const Positions>& list) {
    const auto number = read<std::uint32_t>();
    if (number == lists_.size() + 1) {
      if (number > kMostLists)
        refuse_frame(cat("it has too many lists of positions; the limit is ", kMostLists));
      lists_.push_back(std::make_shared<Positions>(read<std::vector<std::uint32_t>>()));
    }
    if (number > lists_.size()) refuse_frame("a list of positions is missing");
    if (number > 0) list = lists_[number - 1];
  }

 private:
  template <class T>
  void read_if_present(T& value) {
    if (!bytes_.empty()) read(value);
  }

  template <class Enum>
  Enum read_enum(Enum first, Enum last) {
    const auto value = static_cast<Enum>(read<std::uint8_t>());
    if (value < first || value > last) refuse_frame("a code is unknown");
    return value;
  }

  std::string_view take(std::size_t count) {
    if (count > bytes_.size()) refuse_frame("it ends early");
    const std::string_view taken = bytes_.substr(0, count);
    bytes_.remove_prefix(count);
    return taken;
  }

  std::string_view bytes_;
  std::vector<std::shared_ptr<const Positions>> lists_;
};

template <std::size_t kIndex = 0>
Message read_body(Reader& reader, std::size_t type) {
  if constexpr (kIndex == std::variant_size_v<Message>) {
    refuse_frame("its type is unknown");
  } else {
    if (type == kIndex + 1) return reader.read<std::variant_alternative_t<kIndex, Message>>();
    return read_body<kIndex + 1>(reader, type);
  }
}

}  // namespace

void encode(Message&& message, std::string& out) {
  const std::size_t start = out.size();
  try {
    out.append(kLengthBytes, '\0');
    out += static_cast<char>(message.index() + 1);
    std::visit([&](auto& body) { Writer(out).write(body); }, message);
  } catch (...) {
    out.resize(start);
    throw;
  }
  const auto length = static_cast<std::uint32_t>(out.size() - start - kLengthBytes);
  std::memcpy(&out[start], &length, sizeof length);
}

std::string encode(Message message) {
  std::string out;
  encode(std::move(message), out);
  return out;
}

std::optional<std::size_t> frame_size(std::string_view bytes, std::size_t limit) {
  if (bytes.size() < kLengthBytes) return std::nullopt;
  const std::size_t size = kLengthBytes + Reader(bytes).read<std::uint32_t>();
  if (size > limit) {
    fail(Code::kRefused, "the other end does not speak Towline's protocol (a frame has ", size,
         " bytes; the limit is ", format_size(limit), ")");
  }
  return size;
}

Message decode(std::string_view frame) {
  Reader reader(frame);
  reader.read<std::uint32_t>();
  return read_body(reader, reader.read<std::uint8_t>());
}

}  // namespace towline::wire
