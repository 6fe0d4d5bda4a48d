#include "bindings/node.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "bindings/calls.h"
#include "bindings/courier.h"
#include "bindings/settings.h"
#include "bindings/tracing.h"
#include "node/metrics.h"
#include "node/report.h"

namespace nb = nanobind;

// Sources and destinations are passed to the core by copy, so that their last reference usually goes here,
// under the GIL, and wakes no courier.
namespace towline::bindings {
namespace {

using Text = const std::string&;
using MaybeText = const std::optional<std::string>&;
using Addresses = const std::vector<std::string>&;

// Closing waits for threads and unmaps the pool, which must not stop the rest of Python.
class PythonNode : public Node {
 public:
  using Node::Node;
  ~PythonNode() {
    PyThreadState* state = PyEval_SaveThread();
    attempt([this] { close(Seconds{0}); });
    take_gil(state);
    courier::finish_releases();
  }
};

// `call` is (timeout, out, group, select, content, only).
GetOptions get_options(const nb::tuple& call) {
  return {.timeout = Seconds(nb::cast<double>(call[0])),
          .out = out_of(call[1]),
          .select = import_selection(nb::borrow<nb::list>(call[3])),
          .group = nb::cast<std::string>(call[2]),
          .content = nb::cast<std::string>(call[4]),
          .only = import_parts(call[5])};
}

// `call` is (timeout, out, content, exclusive).
TakeOptions take_options(const nb::tuple& call) {
  return {.timeout = Seconds(nb::cast<double>(call[0])),
          .out = out_of(call[1]),
          .content = nb::cast<std::string>(call[2]),
          .exclusive = nb::cast<bool>(call[3])};
}

void log_to_python(LogLevel level, Text message) {
  courier::defer([level, message] {
    try {
      nb::module_::import_("logging").attr("getLogger")("towline").attr("log")(static_cast<int>(level), "%s",
                                                                               lenient_text(message));
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("logging for Towline");
    }
  });
}

void construct(PythonNode* self, const Settings& settings) {
  Options options = options_of(settings);
  options.log = log_to_python;
  options.trace = tracing::start;
  nb::module_::import_("logging");  // Else the courier would, with the GIL, during the first transfer.
  without_gil([&](const Interrupt& /*unused*/) { return new (self) PythonNode(options); });
}

nb::object empty(PythonNode& node, const Shape& shape, std::string_view dtype, double timeout) {
  return export_tensor(without_gil([&](const Interrupt& interrupt) {
    return node.empty(shape, DType::parse(dtype), Seconds(timeout), interrupt);
  }));
}

template <Op (Node::*kStart)(Text, Item, const PutOptions&)>
Op put(PythonNode& node, Text key, const nb::bytes& metadata, const nb::list& leaves, std::int64_t readers,
       double ttl, bool copy, double timeout, Text group, std::int64_t ready, bool retries) {
  const Item item = item_of(metadata, leaves);
  const auto written = ready < 0 ? std::nullopt : std::optional<std::uint64_t>(ready);
  return start_without_gil([&](const Interrupt& interrupt) {
    return std::invoke(
        kStart, static_cast<Node&>(node), key, item,
        PutOptions{readers, Seconds(ttl), copy, Seconds(timeout), group, interrupt, written, retries});
  });
}

template <Op (Node::*kStart)(Addresses, Text, Item, const PushOptions&)>
Op push(PythonNode& node, Addresses addresses, Text key, const nb::bytes& metadata, const nb::list& leaves,
        Text content, bool copy, double timeout, Text group) {
  const Item item = item_of(metadata, leaves);
  return start_without_gil([&](const Interrupt& interrupt) {
    return std::invoke(kStart, static_cast<Node&>(node), addresses, key, item,
                       PushOptions{content, copy, Seconds(timeout), group, interrupt});
  });
}

nb::object get(PythonNode& node, Text address, Text key, const nb::tuple& call, nb::handle join,
               nb::handle flat) {
  return received(get_options(call), join, flat,
                  [&](GetOptions&& options) { return node.get_async(address, key, std::move(options)); });
}

// The metadata, and the shape, dtype and size of each tensor by its name.
nb::tuple describe_item(PythonNode& node, Text address, Text key, double timeout) {
  const Item item = without_gil(
      [&](const Interrupt& interrupt) { return node.describe(address, key, Seconds(timeout), interrupt); });
  nb::dict specs;
  for (const Tensor& tensor : item.tensors)
    specs[lenient_text(tensor.name)] =
        nb::make_tuple(nb::tuple(nb::cast(tensor.shape)), tensor.dtype.name(), tensor.nbytes());
  return nb::make_tuple(nb::bytes(item.metadata.data(), item.metadata.size()), specs);
}

StreamWriter open_stream(PythonNode& node, Text key, std::int64_t readers, std::uint64_t window, double ttl,
                         Text group) {
  return node.open_stream(key, {readers, window, Seconds(ttl), group});
}

nb::object take(PythonNode& node, Text key, const nb::tuple& call, nb::handle join, nb::handle flat) {
  return received(take_options(call), join, flat,
                  [&](TakeOptions&& options) { return node.take_async(key, std::move(options)); });
}

Op get_async(PythonNode& node, Text address, Text key, const nb::tuple& call) {
  return started(get_options(call),
                 [&](const GetOptions& options) { return node.get_async(address, key, options); });
}

Op take_async(PythonNode& node, Text key, const nb::tuple& call) {
  return started(take_options(call),
                 [&](const TakeOptions& options) { return node.take_async(key, options); });
}

template <void (Node::*kChange)(const std::vector<Tensor>&)>
void change_registration(PythonNode& node, const nb::list& leaves) {
  const std::vector<Tensor> tensors = import_tensors(leaves, false);
  without_gil([&](const Interrupt& /*unused*/) { std::invoke(kChange, node, tensors); });
  courier::finish_releases();
}

nb::object lookup(PythonNode& node, Text content, Text group, bool counts) {
  std::optional<Item> item = node.lookup(content, group, counts);
  return item ? nb::object(to_python(std::move(*item), true)) : nb::none();
}

nb::tuple keep(PythonNode& node, Text content, const nb::bytes& metadata, const nb::list& leaves,
               double timeout, Text group) {
  const Item item = item_of(metadata, leaves);
  return to_python(without_gil([&](const Interrupt& interrupt) {
                     return node.keep(content, item, Seconds(timeout), interrupt, group);
                   }),
                   true);
}

Watch watch(PythonNode& node, const std::optional<std::vector<std::string>>& addresses) {
  return without_gil([&](const Interrupt& interrupt) {
    return addresses ? node.watch(*addresses, interrupt) : node.watch();
  });
}

std::size_t cancel(PythonNode& node, MaybeText key, MaybeText group) {
  const std::size_t count = without_gil([&](const Interrupt& /*unused*/) { return node.cancel(key, group); });
  courier::finish_releases();
  return count;
}

Op cancel_at(PythonNode& node, Addresses addresses, MaybeText key, MaybeText group, double timeout) {
  return node.cancel_at(addresses, key, group, Seconds(timeout));
}

void close(PythonNode& node, double timeout) {
  without_gil([&](const Interrupt& interrupt) { node.close(Seconds(timeout), interrupt); });
  courier::finish_releases();
}

}  // namespace

void define_node(nb::module_& module) {
  const auto maybe = nb::arg().none();
  nb::class_<PythonNode>(module, "Node")
      .def("__init__", construct)
      .def_prop_ro("address", &Node::address)
      .def_prop_rw("ranks", &Node::ranks, &Node::set_ranks)
      .def("empty", empty)
      .def("put", put<&Node::put>, tracing::Traced())
      .def("put_async", put<&Node::put_async>, tracing::Traced())
      .def("get", get, nb::arg(), nb::arg(), nb::arg(), nb::arg(), maybe, tracing::Traced())
      .def("get_async", get_async, tracing::Traced())
      .def("describe", describe_item, tracing::Traced())
      .def("open_stream", open_stream, tracing::Traced())
      .def("read_stream", &Node::read_stream, tracing::Traced())
      .def("push", push<&Node::push>, tracing::Traced())
      .def("push_async", push<&Node::push_async>, tracing::Traced())
      .def("take", take, nb::arg(), nb::arg(), nb::arg(), maybe, tracing::Traced())
      .def("take_async", take_async, tracing::Traced())
      .def("lookup", lookup, nb::arg(), nb::arg(), nb::arg("counts") = true)
      .def("keep", keep)
      .def("status", [](const PythonNode& node, Text key) { return name(node.status(key)); })
      .def("clear_cache", &Node::clear_cache)
      .def("watch", watch, maybe)
      .def("cancel", cancel, maybe, maybe)
      .def("cancel_at", cancel_at, nb::arg(), maybe, maybe, nb::arg())
      .def("register", change_registration<&Node::register_memory>)
      .def("unregister", change_registration<&Node::unregister_memory>)
      .def("raw", &Node::raw)
      .def("stats", [](const PythonNode& node) { return to_json(node.stats()); })
      .def("close", close);
  module.def("zero_stats", [] { return to_json(Metrics::zeroes()); });
}

}  // namespace towline::bindings
