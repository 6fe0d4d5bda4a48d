#include "bindings/raw.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <array>
#include <cstring>

#include "base/error.h"
#include "bindings/blocking.h"
#include "bindings/integers.h"
#include "bindings/results.h"
#include "bindings/tracing.h"
#include "memory/copy.h"
#include "memory/region.h"
#include "node/completion.h"

namespace nb = nanobind;

namespace towline::bindings {
namespace {

using Numbers = std::vector<std::uint64_t>;
using Text = const std::string&;

// An array of that very type is copied whole. Anything else is read as a sequence of integers.
template <class Number = std::uint64_t>
std::vector<Number> numbers_of(nb::handle given) {
  std::vector<Number> numbers;
  Py_buffer view;
  if (PyObject_CheckBuffer(given.ptr()) != 0 &&
      PyObject_GetBuffer(given.ptr(), &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) == 0) {
    const std::string_view format = view.format;
    const bool fits = view.ndim == 1 && view.itemsize == sizeof(Number) &&
                      (format == "I" || format == "L" || format == "Q");
    if (fits && view.len > 0) {
      numbers.resize(static_cast<std::size_t>(view.shape[0]));
      std::memcpy(numbers.data(), view.buf, static_cast<std::size_t>(view.len));
    }
    PyBuffer_Release(&view);
    if (fits) return numbers;
  }
  PyErr_Clear();
  if (auto listed = integers_of<Number>(given)) return std::move(*listed);
  throw nb::type_error(
      cat("addresses, lengths and indices are integers from 0 to 2**", 8 * sizeof(Number), " - 1").c_str());
}

struct PythonList {
  std::shared_ptr<const PreparedList> list;
};

struct PythonTransfer {
  std::shared_ptr<const PreparedTransfer> transfer;
};

Direction direction_of(bool writes) { return writes ? Direction::kWrite : Direction::kRead; }

PythonList prepare_rows(const Raw& raw, nb::handle addresses, nb::handle lengths, nb::handle strides,
                        nb::handle counts) {
  return {raw.prepare(numbers_of(addresses), numbers_of(lengths), numbers_of(strides), numbers_of(counts))};
}

PythonTransfer prepare_pieces(bool writes, nb::handle here, nb::handle there, nb::handle lengths) {
  return {Raw::prepare(direction_of(writes), {numbers_of(here), numbers_of(there), numbers_of(lengths)})};
}

PythonTransfer prepare_chosen(bool writes, const PythonList& here, nb::handle own, const PythonList& there,
                              nb::handle theirs) {
  return {Raw::prepare(direction_of(writes), {here.list, numbers_of<std::uint32_t>(own)},
                       {there.list, numbers_of<std::uint32_t>(theirs)})};
}

nb::bytes exposed(const Raw& raw) {
  const auto rows = raw.exposed();
  return nb::bytes(rows.data(), rows.size() * sizeof rows.front());
}

std::optional<std::size_t> first_unexposed(const Raw& raw, nb::handle addresses, nb::handle lengths) {
  return raw.first_unexposed(numbers_of(addresses), numbers_of(lengths));
}

using BinaryNote = std::pair<nb::bytes, nb::bytes>;

// Nothing if it has been done on this thread.
std::optional<Op> start(const Raw& raw, Text peer, std::uint64_t incarnation, const PythonTransfer& prepared,
                        const std::optional<BinaryNote>& note, double timeout) {
  RawOptions options{.timeout = Seconds(timeout), .incarnation = incarnation};
  if (note)
    options.note = {{note->first.c_str(), note->first.size()}, {note->second.c_str(), note->second.size()}};
  const auto read_directly = [&](const Interrupt& /*unused*/) {
    return raw.read_directly(peer, *prepared.transfer, incarnation);
  };
  if (!note && without_gil(read_directly)) return std::nullopt;
  return start_without_gil(
      [&](const Interrupt& /*unused*/) { return raw.start(peer, *prepared.transfer, options); });
}

Op start_transfer(const Raw& raw, bool writes, Text peer, const Pieces& pieces, const RawOptions& options) {
  return writes ? raw.write(peer, pieces, options) : raw.read(peer, pieces, options);
}

Op transfer_async(const Raw& raw, bool writes, Text peer, nb::handle here, nb::handle there,
                  nb::handle lengths, double timeout) {
  const std::array<Numbers, 3> lists{numbers_of(here), numbers_of(there), numbers_of(lengths)};
  return start_without_gil([&](const Interrupt& /*unused*/) {
    return start_transfer(raw, writes, peer, {lists[0], lists[1], lists[2]}, {Seconds(timeout)});
  });
}

void transfer(const Raw& raw, bool writes, Text peer, nb::handle here, nb::handle there, nb::handle lengths,
              double timeout, std::optional<std::uintptr_t> stream) {
  const std::array<Numbers, 3> lists{numbers_of(here), numbers_of(there), numbers_of(lengths)};
  without_gil([&](const Interrupt& interrupt) {
    const Pieces pieces{lists[0], lists[1], lists[2]};
    if (!writes && !stream && raw.read_directly(peer, pieces)) return;
    const RawOptions options{Seconds(timeout), stream ? std::optional(Stream{*stream}) : std::nullopt};
    Completion::of(start_transfer(raw, writes, peer, pieces, options)).await(interrupt);
  });
}

void expose(const Raw& raw, nb::handle addresses, nb::handle lengths) {
  const std::array<Numbers, 2> lists{numbers_of(addresses), numbers_of(lengths)};
  without_gil([&](const Interrupt& /*unused*/) { raw.expose(lists[0], lists[1]); });
}

std::uint64_t probe(const Raw& raw, Text peer, double timeout) {
  return without_gil(
      [&](const Interrupt& interrupt) { return raw.probe(peer, Seconds(timeout), interrupt); });
}

Op send_note(const Raw& raw, Text peer, Text name, Text text, double timeout) {
  return raw.send_note(peer, {name, text}, Seconds(timeout));
}

nb::list take_notes(const Raw& raw) {
  const auto as_bytes = [](const std::string& text) { return nb::bytes(text.data(), text.size()); };
  nb::list notes;
  for (const Note& note : raw.take_notes())
    notes.append(nb::make_tuple(as_bytes(note.name), as_bytes(note.text)));
  return notes;
}

// The map of the process is read only for an address that it did not have last time. The copy finds out
// if the memory has gone since.
Layout host_memory(Range range, bool writing) {
  if (!was_host_memory(range, writing)) {
    const Region region = without_gil([&](const Interrupt& /*unused*/) { return inspect({range}).front(); });
    if (region.device != kHost) fail(Code::kInvalidArgument, describe(range), " are on a GPU");
    if (writing && !region.writable) fail(Code::kInvalidArgument, describe(range), " are read-only");
  }
  return Layout::of_pieces({range});
}

nb::bytes read_memory(std::uint64_t address, std::uint64_t length) {
  const Layout source = host_memory({address, length}, false);
  nb::bytes bytes(static_cast<const char*>(nullptr), length);
  gather(source, {0, length}, PyBytes_AsString(bytes.ptr()));
  return bytes;
}

void write_memory(std::uint64_t address, const nb::bytes& bytes) {
  scatter(bytes.c_str(), host_memory({address, bytes.size()}, true), {0, bytes.size()});
}

}  // namespace

void define_raw(nb::module_& module) {
  const nb::class_<PythonList> opaque(module, "PreparedList");
  nb::class_<PythonTransfer>(module, "PreparedTransfer")
      .def_static("of_pieces", prepare_pieces)
      .def_static("of_chosen", prepare_chosen)
      .def_prop_ro("nbytes", [](const PythonTransfer& self) { return Raw::size_of(*self.transfer); });
  nb::class_<Raw>(module, "Raw")
      .def("prepare", prepare_rows)
      .def("start", start, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), tracing::Traced())
      .def("transfer", transfer, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("stream").none() = nb::none(), tracing::Traced())
      .def("transfer_async", transfer_async, tracing::Traced())
      .def("expose", expose)
      .def("exposed", exposed)
      .def("first_unexposed", first_unexposed)
      .def("withdraw", &Raw::withdraw_async)
      .def("is_connected", &Raw::is_connected)
      .def("probe", probe)
      .def("send_note", send_note)
      .def("take_notes", take_notes);
  module.def("read_memory", read_memory);
  module.def("write_memory", write_memory);
}

}  // namespace towline::bindings
