// towline._core: the C++ API with Python's types. The package around it adds nesting and asyncio.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <cstring>

#include "bindings/blocking.h"
#include "bindings/courier.h"
#include "bindings/tensors.h"
#include "towline/towline.h"

namespace nb = nanobind;

namespace towline::bindings {
namespace {

// The thread that closes the nodes as Python exits; zero until then.
std::atomic<unsigned long> exiting_thread = 0;

nb::object lenient_text(std::string_view text) {
  return nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

void translate(const std::exception_ptr& thrown, void* errors) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A daemon thread whose call was ended by the exit has nothing to report, and SystemExit ends it quietly.
    const unsigned long exiting = exiting_thread;
    if (exiting != 0 && exiting != PyThread_get_thread_ident()) return PyErr_SetNone(PyExc_SystemExit);
    const nb::object type = nb::handle(static_cast<PyObject*>(errors)).attr(lenient_text(name(error.code())));
    PyErr_SetObject(type.ptr(), lenient_text(error.what()).ptr());
  }
}

// The metadata, and the tensors by name: none if they are the caller's own.
nb::tuple to_python(Item item, bool with_tensors) {
  nb::dict tensors;
  for (Tensor& tensor : item.tensors) {
    const nb::object name = lenient_text(tensor.name);
    if (with_tensors) tensors[name] = export_tensor(std::move(tensor));
  }
  return nb::make_tuple(nb::bytes(item.metadata.data(), item.metadata.size()), tensors);
}

GetOptions get_options(double timeout, const std::optional<nb::list>& out, const std::string& group) {
  GetOptions options{.timeout = Seconds(timeout), .group = group};
  if (out) options.out = import_tensors(*out, true);
  return options;
}

nb::dict to_python(const Stats& stats) {
  nb::dict peers;
  for (const PeerStats& peer : stats.peers) {
    nb::dict entry;
    entry["transport"] = peer.transport;
    entry["reason"] = peer.reason;
    entry["incarnation"] = peer.incarnation;
    peers[peer.address.c_str()] = entry;
  }
  nb::dict all;
  all["pool_bytes"] = stats.pool_bytes;
  all["pool_bytes_used"] = stats.pool_bytes_used;
  all["pool_largest_gap"] = stats.pool_largest_gap;
  all["pool_waiters"] = stats.pool_waiters;
  all["registered_bytes"] = stats.registered_bytes;
  all["offers"] = stats.offers;
  all["leases"] = stats.leases;
  all["waiting_readers"] = stats.waiting_readers;
  all["gets"] = stats.gets;
  all["sessions"] = stats.sessions;
  all["connections_rejected"] = stats.connections_rejected;
  all["bytes_received"] = stats.bytes_received;
  all["bytes_by_route"] = stats.bytes_by_route;
  all["errors"] = stats.errors;
  all["peers"] = peers;
  return all;
}

void define_op(nb::module_& module) {
  nb::class_<Op>(module, "Op")
      .def("done", &Op::done)
      .def(
          "result",
          [](const Op& op, std::optional<double> timeout, bool with_tensors) {
            Item item;
            without_gil([&](const Interrupt& interrupt) {
              item = op.result(timeout ? std::optional(Seconds(*timeout)) : std::nullopt, [&] {
                const bool interrupted = interrupt();
                if (interrupted) op.cancel();
                return interrupted;
              });
            });
            courier::drain();
            return to_python(std::move(item), with_tensors);
          },
          nb::arg().none(), nb::arg())
      .def("cancel",
           [](const Op& op) {
             bool cancelled = false;
             without_gil([&](const Interrupt& /*unused*/) { cancelled = op.cancel(); });
             return cancelled;
           })
      .def("on_done", [](const Op& op, nb::callable callback) {
        op.on_done([held = callback.release()] {
          courier::defer([held] {
            const nb::object function = nb::steal(held);
            if (!nb::steal(PyObject_CallNoArgs(function.ptr())).is_valid())
              PyErr_WriteUnraisable(function.ptr());
          });
        });
      });
}

void define_node(nb::module_& module) {
  nb::class_<Node>(module, "Node")
      .def("__init__",
           [](Node* self, const std::map<std::string, std::string>& settings) {
             std::vector<std::string> given;
             given.reserve(settings.size());
             for (const auto& [name, value] : settings) given.push_back(name);
             Options options = Options::from_environment(given);
             for (const auto& [name, value] : settings) options.set(name, value);
             without_gil([&](const Interrupt& /*unused*/) { new (self) Node(options); });
           })
      .def_prop_ro("address", &Node::address)
      .def("empty",
           [](Node& node, const Shape& shape, std::string_view dtype, double timeout) {
             Tensor tensor;
             without_gil([&](const Interrupt& interrupt) {
               tensor = node.empty(shape, DType::parse(dtype), Seconds(timeout), interrupt);
             });
             return export_tensor(std::move(tensor));
           })
      .def("put",
           [](Node& node, const std::string& key, const nb::bytes& metadata, const nb::list& leaves,
              std::int64_t readers, double ttl, bool copy, double timeout, const std::string& group) {
             // Passed by copy, so that the last reference of a copied source goes here, under the GIL.
             const Item item{import_tensors(leaves, false), {metadata.c_str(), metadata.size()}};
             std::optional<Op> op;
             without_gil([&](const Interrupt& interrupt) {
               op = node.put(key, item, {readers, Seconds(ttl), copy, Seconds(timeout), group, interrupt});
             });
             return op;
           })
      .def(
          "get",
          [](Node& node, const std::string& address, const std::string& key, double timeout,
             const std::optional<nb::list>& out, const std::string& group) {
            GetOptions options = get_options(timeout, out, group);
            Item item;
            without_gil([&](const Interrupt& interrupt) {
              options.interrupt = interrupt;
              item = node.get(address, key, options);
            });
            return to_python(std::move(item), !out);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def(
          "get_async",
          [](Node& node, const std::string& address, const std::string& key, double timeout,
             const std::optional<nb::list>& out, const std::string& group) {
            return node.get_async(address, key, get_options(timeout, out, group));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def(
          "cancel",
          [](Node& node, const std::optional<std::string>& key, const std::optional<std::string>& group) {
            std::size_t count = 0;
            without_gil([&](const Interrupt& /*unused*/) { count = node.cancel(key, group); });
            courier::drain();
            return count;
          },
          nb::arg().none(), nb::arg().none())
      .def("register",
           [](Node& node, const nb::list& leaves) { node.register_memory(import_tensors(leaves, false)); })
      .def("unregister",
           [](Node& node, const nb::list& leaves) { node.unregister_memory(import_tensors(leaves, false)); })
      .def("stats", [](const Node& node) { return to_python(node.stats()); })
      .def("close", [](Node& node, double timeout) {
        without_gil([&](const Interrupt& /*unused*/) { node.close(Seconds(timeout)); });
        courier::drain();
      });
}

void define_module(nb::module_& module) {
  nb::set_leak_warnings(false);  // Daemon threads hold their nodes past the end.
  nb::register_exception_translator(translate, nb::module_::import_("towline._errors").release().ptr());
  define_tensor(module);
  define_op(module);
  define_node(module);
  module.def("parse_size", parse_size);
  module.def("format_size", format_size);
  module.def("item_size", [](std::string_view dtype) { return DType::parse(dtype).size(); });
  module.def("begin_exit", [] { exiting_thread = PyThread_get_thread_ident(); });
  module.def("stop_courier", courier::stop);
  module.def("run_courier", [] {
    for (bool running = true; running; courier::drain()) {
      without_gil([&](const Interrupt& /*unused*/) { running = courier::wait(); });
    }
  });
}

}  // namespace
}  // namespace towline::bindings

NB_MODULE(_core, module) { towline::bindings::define_module(module); }  // NOLINT: the macro is nanobind's.
