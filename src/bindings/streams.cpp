#include "bindings/streams.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings/calls.h"
#include "bindings/courier.h"
#include "bindings/tracing.h"
#include "node/stream_end.h"

namespace nb = nanobind;

// A small chunk takes less time than letting go of the GIL would.
namespace towline::bindings {
namespace {

std::optional<Op> write_chunk(const StreamWriter& writer, const nb::bytes& metadata, const nb::list& leaves,
                              bool copy, double timeout) {
  const Item chunk = item_of(metadata, leaves);
  const StreamEnd& end = StreamEnd::of(writer);
  to_duration(Seconds(timeout), "timeout");
  if (end.try_write(chunk)) return std::nullopt;
  return start_without_gil([&](const Interrupt& interrupt) {
    Op write = end.start_write(chunk, {copy, Seconds(timeout)}, true);
    Completion::of(write).await_staging(interrupt);
    return write;
  });
}

Op write_chunk_async(const StreamWriter& writer, const nb::bytes& metadata, const nb::list& leaves, bool copy,
                     double timeout) {
  const Item chunk = item_of(metadata, leaves);
  return start_without_gil(
      [&](const Interrupt& /*unused*/) { return writer.write_async(chunk, {copy, Seconds(timeout)}); });
}

// `call` is (timeout, out, select, only).
ReadOptions read_options(const nb::tuple& call) {
  return {Seconds(nb::cast<double>(call[0])), out_of(call[1]),
          import_selection(nb::borrow<nb::list>(call[2])), import_parts(call[3])};
}

// `absent` if the next chunk is not here.
nb::object try_read(const StreamReader& reader, nb::handle join, nb::handle absent) {
  const StreamEnd& end = StreamEnd::of(reader);
  std::optional<protocol::follows::Taken> taken = end.try_read();
  if (!taken) return nb::borrow(absent);
  try {
    const nb::tuple parts = to_python(Item{taken->tensors, taken->manifest->metadata}, true);
    return join(parts[0], parts[1], nb::none());
  } catch (const nb::python_error& error) {
    if (may_serve_later(error)) end.give_back(std::move(*taken));
    throw;
  }
}

nb::object read_chunk(const StreamReader& reader, const nb::tuple& call, nb::handle join, nb::handle flat) {
  return received(read_options(call), join, flat,
                  [&](ReadOptions&& options) { return reader.read_async(std::move(options)); });
}

Op read_chunk_async(const StreamReader& reader, const nb::tuple& call) {
  return started(read_options(call), [&](const ReadOptions& options) { return reader.read_async(options); });
}

template <class Work>
void end_stream(const Work& work) {
  without_gil([&](const Interrupt& /*unused*/) { work(); });
  courier::finish_releases();
}

}  // namespace

void define_streams(nb::module_& module) {
  nb::class_<StreamWriter>(module, "StreamWriter")
      .def("write", write_chunk, tracing::Traced())
      .def("write_async", write_chunk_async, tracing::Traced())
      .def("close", &StreamWriter::close)
      .def("abort", [](const StreamWriter& writer,
                       const std::string& reason) { end_stream([&] { writer.abort(reason); }); })
      .def("op", [](const StreamWriter& writer) { return writer.op(); });
  nb::class_<StreamReader>(module, "StreamReader")
      .def("try_read", try_read)
      .def("read", read_chunk, nb::arg(), nb::arg(), nb::arg().none(), tracing::Traced())
      .def("read_async", read_chunk_async, tracing::Traced())
      .def("close", [](const StreamReader& reader) { end_stream([&] { reader.close(); }); });
}

}  // namespace towline::bindings
