#include "bindings/raw.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <array>
#include <cstring>

#include "base/error.h"
#include "bindings/blocking.h"
#include "bindings/integers.h"
#include "bindings/results.h"
#include "memory/copy.h"
#include "memory/region.h"
#include "node/completion.h"

namespace nb = nanobind;

namespace towline::bindings {
namespace {

using Numbers = std::vector<std::uint64_t>;
using Text = const std::string&;

// An array of uint64 is copied whole. Anything else is read as a sequence of integers.
Numbers numbers_of(nb::handle given) {
  Numbers numbers;
  Py_buffer view;
  if (PyObject_CheckBuffer(given.ptr()) != 0 &&
      PyObject_GetBuffer(given.ptr(), &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) == 0) {
    const std::string_view format = view.format;
    const bool fits = view.ndim == 1 && view.itemsize == 8 && (format == "L" || format == "Q");
    if (fits && view.len > 0) {
      numbers.resize(static_cast<std::size_t>(view.shape[0]));
      std::memcpy(numbers.data(), view.buf, static_cast<std::size_t>(view.len));
    }
    PyBuffer_Release(&view);
    if (fits) return numbers;
  }
  PyErr_Clear();
  if (auto listed = integers_of<std::uint64_t>(given)) return std::move(*listed);
  throw nb::type_error("addresses and lengths are integers from 0 to 2**64 - 1");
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
  nb::list notes;
  for (const Note& note : raw.take_notes())
    notes.append(nb::make_tuple(lenient_text(note.name), lenient_text(note.text)));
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
  nb::class_<Raw>(module, "Raw")
      .def("transfer", transfer, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("stream").none() = nb::none())
      .def("transfer_async", transfer_async)
      .def("expose", expose)
      .def("withdraw", &Raw::withdraw_async)
      .def("is_connected", &Raw::is_connected)
      .def("probe", probe)
      .def("send_note", send_note)
      .def("take_notes", take_notes);
  module.def("read_memory", read_memory);
  module.def("write_memory", write_memory);
}

}  // namespace towline::bindings
