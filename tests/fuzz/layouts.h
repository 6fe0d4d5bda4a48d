// What a node makes of the tensors, segments, selections and keys that it is given.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

#include "memory/cursor.h"
#include "memory/destination.h"
#include "memory/host_copy.h"
#include "memory/tensor.h"
#include "target.h"
#include "transport/verbs/chains.h"

namespace towline::fuzz {

/// Real memory, so that AddressSanitizer sees a copy that leaves it.
class Arena {
 public:
  static constexpr std::uint64_t kBytes = 4096;

  Arena() { std::iota(bytes_.begin(), bytes_.end(), std::uint8_t{0}); }
  std::uint8_t* data() { return bytes_.data(); }
  Range addresses() const { return {reinterpret_cast<std::uint64_t>(bytes_.data()), kBytes}; }

 private:
  std::vector<std::uint8_t> bytes_ = std::vector<std::uint8_t>(kBytes);
};

inline Arena& arena() {
  static Arena the_one;
  return the_one;
}

/// Where a byte of the payload lies, by the wire format's definition and without a Cursor.
inline std::uint64_t address_of(const Layout& layout, std::uint64_t offset) {
  const std::vector<Segment> segments = layout.segments();
  for (std::size_t at = 0;; ++at) {
    const Segment& segment = segments[at];
    std::uint64_t bytes = segment.run;
    for (const Axis& axis : segment.axes) bytes *= axis.count;
    if (offset >= bytes) {
      offset -= bytes;
      continue;
    }
    std::uint64_t address = segment.base + offset % segment.run;
    std::uint64_t runs = offset / segment.run;
    for (auto axis = segment.axes.rbegin(); axis != segment.axes.rend(); runs /= axis++->count) {
      const std::uint64_t index = runs % axis->count;
      address +=
          static_cast<std::uint64_t>(axis->stride) * (axis->list ? axis->list->values.at(index) : index);
    }
    require(layout.extents()[at].contains({address, 1}), "a segment's bytes lie within its extent");
    return address;
  }
}

/// As the kernel is given a short part of the payload.
inline void check_listing(const Layout& layout, Range part) {
  std::vector<iovec> pieces;
  list_pieces(layout, part, pieces);
  std::uint64_t offset = part.offset;
  for (const iovec& piece : pieces) {
    require(reinterpret_cast<std::uint64_t>(piece.iov_base) == address_of(layout, offset),
            "a piece starts at its byte");
    offset += piece.iov_len;
  }
  require(offset == part.end(), "pieces add up to their range");
}

/// Looks at the start, the middle and the end, as a layout may have 2^56 bytes.
inline void check_layout(const Layout& layout) {
  const std::uint64_t size = layout.size();
  require(size <= kMaxBytes, "a layout's size cannot overflow");
  const bool is_real = layout.lies_within(arena().addresses());
  for (const std::uint64_t start : {std::uint64_t{0}, size / 3, size - std::min<std::uint64_t>(size, 19)}) {
    Cursor cursor(layout, {start, size - start});
    for (int step = 0; step < 12 && cursor.left() > 0; ++step) {
      const std::uint64_t offset = size - cursor.left();
      const Row row = step % 3 == 0 ? cursor.peek() : cursor.peek_row();
      const std::uint64_t bytes = row.count * row.length;
      require(bytes > 0 && bytes <= cursor.left(), "a cursor moves on, and stays in its range");
      const std::uint64_t last_run = row.address + static_cast<std::uint64_t>(row.stride) * (row.count - 1);
      require(row.address == address_of(layout, offset) &&
                  last_run + row.length - 1 == address_of(layout, offset + bytes - 1),
              "a cursor gives the addresses that the segments define");
      cursor.skip_row(bytes);
    }
    const Range part{start, std::min<std::uint64_t>(size - start, 48)};
    check_listing(layout, part);
    if (!is_real) continue;
    std::vector<char> copied(part.length);
    host::gather(layout, part, copied.data());
    for (std::size_t at = 0; at < copied.size(); ++at) {
      require(copied[at] == *reinterpret_cast<const char*>(address_of(layout, start + at)),
              "a copy is exact");
    }
  }
}

inline void check_manifest(const Manifest& manifest) {
  if (!accepts(Code::kInvalidArgument, [&] { manifest.check(); })) return;
  const std::uint64_t room = manifest.placed_bytes();
  require(room >= manifest.payload_bytes() && room <= 2 * kMaxBytes, "an item's room holds its payload");
  const std::vector<Tensor> placed = manifest.place(reinterpret_cast<char*>(arena().data()), kHost, nullptr);
  const Layout layout = Layout::of(placed);
  require(layout.size() == manifest.payload_bytes() && layout.lies_within({arena().addresses().offset, room}),
          "placed tensors stay in their slot");
  check_destination(placed);
  require(std::ranges::is_sorted(manifest.match(Manifest::of(placed, {}))),
          "an item matches its own tensors");
}

/// As an RDMA reader cuts a grant into READs, for the first NIC that has its keys.
inline void check_reads(const verbs::KeyedMemory& from) {
  const Layout& source = from.layout;
  verbs::NicDistances distances{};
  if (source.size() == 0 || !accepts(Code::kRefused, [&] { distances = from.distances({0, source.size()}); }))
    return;
  const auto nic = std::ranges::min_element(distances);
  if (*nic == verbs::kNoKey) return;
  const Range whole{kMiB, source.size()};
  const verbs::KeyedMemory to(
      wire::RemoteRegion{.addresses = whole, .bytes = std::string(verbs::kBytesPerNic, 'k')});
  verbs::Chains chains({from, 0}, {to, 0}, source.size());
  std::array<verbs::Read, verbs::QueuePair::kChainReads> room{};
  accepts(Code::kRefused, [&] {
    for (int turn = 0; turn < 2 && chains.left() > 0; ++turn) {
      for (const verbs::Read& read :
           chains.next(room, static_cast<std::uint8_t>(nic - distances.begin()), 0)) {
        require(read.length > 0 && whole.contains({read.to, read.length}), "a READ lands in the destination");
        require(read.from == address_of(source, read.to - whole.offset), "a READ fetches the right bytes");
      }
    }
  });
}

inline void check_grant(const wire::Grant& grant) {
  if (grant.manifest) check_manifest(*grant.manifest);
  const Layout& source = grant.segments;
  check_layout(source);
  // As a neighbour reads a pool.
  if (source.lies_within({0, Arena::kBytes})) {
    const Layout mapped = source.rebased(0, arena().addresses().offset);
    require(mapped.lies_within(arena().addresses()), "a mapped grant stays in the pool");
    check_layout(mapped);
  }
  for (const Range extent : source.extents()) {
    accepts(Code::kRefused, [&] {
      require(region_at(grant.keys, extent.offset).addresses.contains({extent.offset, 1}),
              "a region holds the address that it was found for");
    });
  }
  check_reads({source, grant.keys});
}

inline void check_pieces(const std::vector<Range>& pieces) {
  Layout layout;
  if (!accepts(Code::kInvalidArgument, [&] { layout = Layout::of_pieces(pieces); })) return;
  std::uint64_t offset = 0;
  for (const Range piece : pieces) {
    require(piece.length == 0 || address_of(layout, offset) == piece.offset,
            "merged pieces keep their order");
    offset += piece.length;
  }
  require(offset == layout.size(), "merged pieces keep their size");
}

/// A peer's selection of a dense tensor, of a reversed one, and of pages. Each fills the arena.
inline void check_select(const Selection& selection) {
  static const auto kPages = std::make_shared<std::vector<std::int64_t>>(Shape{7, 0, 3, 3});
  const Tensor dense{.data = arena().data(), .dtype = {1, 16}, .shape = {4, 8, 2, 32}};
  const Tensor reversed{.data = arena().data() + Arena::kBytes - 1, .shape = {64, 64}, .strides = {-1, -64}};
  const Tensor paged{.data = arena().data(), .shape = {16, 8, 32}, .pages = kPages, .page_dim = 1};
  for (const std::vector<Tensor>& item : {std::vector{dense}, {paged, paged, reversed}}) {
    std::vector<View> views;
    if (!accepts(Code::kInvalidArgument, [&] { views = views_of(item, selection); })) continue;
    const Layout layout = Layout::of_views(views);
    std::uint64_t bytes = 0;
    for (const View& view : views) bytes += dense_bytes(view.dtype, view.shape());
    require(layout.size() == bytes, "a selection's payload has the size of its shapes");
    require(layout.lies_within(arena().addresses()), "a selection stays inside its tensors");
    check_layout(layout);
  }
}

/// A small number for most bytes, and any number after the byte 128.
inline std::int64_t any_integer(Input& input) {
  const int small = input.number();
  return small == 128 ? input.number<std::int64_t>() : small - (small > 128 ? 256 : 0);
}

inline Tensor any_tensor(Input& input) {
  const std::uint8_t form = input.number();
  Tensor tensor{.data = arena().data() + std::size_t{16} * input.number(),
                .dtype = {1, static_cast<std::uint8_t>(8U << (form >> 6U))}};
  for (unsigned axis = 0; axis < (form & 7U); ++axis) {
    tensor.shape.push_back(any_integer(input));
    if ((form & 8U) != 0) tensor.strides.push_back(any_integer(input));
  }
  if ((form & 16U) == 0) return tensor;
  tensor.page_dim = any_integer(input);
  Shape pages(input.number() % 8);
  for (std::int64_t& page : pages) page = any_integer(input);
  tensor.pages = std::make_shared<Shape>(std::move(pages));
  return tensor;
}

/// A caller's tensors, with any shapes, strides and pages.
inline void check_tensors(std::string_view bytes) {
  Input input(bytes);
  std::vector<Tensor> tensors;
  while (!input.empty() && tensors.size() < 4) {
    tensors.push_back(any_tensor(input));
    tensors.back().name = std::to_string(tensors.size());
  }
  Layout layout;
  std::uint64_t payload = 0;
  if (!accepts(Code::kInvalidArgument, [&] {
        payload = Manifest::of(tensors, {}).payload_bytes();
        layout = Layout::of(tensors);
      })) {
    return;
  }
  require(layout.size() == payload, "a layout has the size of its manifest");
  check_layout(layout);
  // Tied tensors rightly share their bytes.
  if (!accepts(Code::kInvalidArgument, [&] { check_destination(tensors); }) || !ties_of(tensors).empty())
    return;
  std::set<std::uint64_t> written;
  for (std::uint64_t offset = 0; offset < std::min<std::uint64_t>(payload, 96); ++offset) {
    require(written.insert(address_of(layout, offset)).second, "no byte of a destination is written twice");
  }
}

}  // namespace towline::fuzz
