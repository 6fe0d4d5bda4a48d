#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <type_traits>

#include "base/error.h"
#include "bindings/blocking.h"
#include "bindings/courier.h"
#include "bindings/dlpack.h"
#include "bindings/integers.h"
#include "bindings/tensors.h"
#include "memory/cuda/driver.h"
#include "memory/manifest.h"
#include "memory/pool_mappings.h"
#include "memory/region.h"
#include "memory/tensor.h"

namespace nb = nanobind;

namespace towline::bindings {
namespace {

struct PageList {
  std::shared_ptr<const std::vector<std::int64_t>> indices;
  std::int64_t dim;
};

// An exporter, and the stream on which its producer's work ends.
struct OnStream {
  nb::object exporter;
  std::uintptr_t stream;
  int device;
};

// Each of these refusals goes on from "an object of type ...".
template <class... Parts>
[[noreturn]] void unfit(const Parts&... parts) {
  fail(Code::kInvalidArgument, parts...);
}

[[noreturn]] void read_only() { unfit("is read-only; receive into writable memory, or without out"); }

DType dtype_of(const Py_buffer& buffer) {
  std::string_view format = buffer.format == nullptr ? "B" : buffer.format;
  const std::string_view whole = format;
  if (format.find_first_of(buffer.itemsize == 1 ? "@=<>!" : "@=<") == 0) format.remove_prefix(1);
  const auto is_one_of = [&](std::string_view letters) {
    return format.size() == 1 && letters.find(format) != std::string_view::npos;
  };
  const auto bits = static_cast<std::uint8_t>(buffer.itemsize * 8);
  // ctypes gives the format of a byte to unions and packed structures.
  if (buffer.itemsize == 1 || !is_one_of("bBc?")) {
    if (is_one_of("bhilqn")) return {0, bits};
    if (is_one_of("BHILQNc")) return {1, bits};
    if (is_one_of("efd")) return {2, bits};
    if (format == "Zf" || format == "Zd") return {5, bits};
    if (format == "?") return {6, bits};
  }
  unfit("has elements of ", buffer.itemsize, " bytes in the format ", quote(whole),
        ", which is no little-endian number; send an array of numbers, or its bytes()");
}

Tensor from_buffer(nb::handle exporter, bool writable) {
  auto taken = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(exporter.ptr(), taken.get(), PyBUF_RECORDS_RO) != 0) {
    const nb::python_error cause;
    unfit("does not share its memory (", nb::str(cause.value()).c_str(), "); pass one that is open");
  }
  const std::shared_ptr<Py_buffer> buffer(taken.release(), [](Py_buffer* held) {
    courier::release([held] { PyBuffer_Release(std::unique_ptr<Py_buffer>(held).get()); });
  });
  if (writable && buffer->readonly != 0) read_only();
  Tensor tensor{.data = buffer->buf, .dtype = dtype_of(*buffer), .owner = buffer};
  tensor.shape.assign(buffer->shape, buffer->shape + buffer->ndim);
  const bool is_plainly_dense =
      buffer->ndim == 1 && buffer->strides != nullptr && *buffer->strides == buffer->itemsize;
  if (buffer->strides != nullptr && !is_plainly_dense)
    tensor.strides.assign(buffer->strides, buffer->strides + buffer->ndim);
  return tensor;
}

// A capsule of torch's holds the tensor, which `set_` or `.data` can give another storage. So that is held
// too.
template <class Managed>
Tensor from_capsule(nb::handle capsule, bool writable, nb::handle storage) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
  if constexpr (std::is_same_v<Managed, dlpack::Versioned>) {
    if (managed->major != 1)
      unfit("comes as DLPack ", managed->major, ", not 1; convert it to NumPy or torch");
    if (writable && (managed->flags & dlpack::kReadOnly) != 0) read_only();
    if (writable && (managed->flags & dlpack::kIsCopied) != 0) {
      unfit("shares only a copy of its memory; receive into a NumPy array or a torch tensor");
    }
  } else if (writable && storage.is_none()) {
    unfit(
        "may be read-only, as JAX's arrays are, and its DLPack is too old to say; receive without out, or "
        "pass "
        "torch.from_dlpack() of it if it may be written");
  }
  const dlpack::View& view = managed->view;
  if (view.device_type != dlpack::kCpu && view.device_type != dlpack::kCuda &&
      view.device_type != dlpack::kCudaPinnedHost && view.device_type != dlpack::kRocmPinnedHost) {
    fail(Code::kUnavailable, "is on DLPack device type ", view.device_type,
         ", and Towline moves host and CUDA memory only; copy it to the host");
  }
  if (view.lanes != (view.code == dlpack::kPackedFloat4 ? 2 : 1)) {
    unfit("has elements of ", view.lanes, " lanes, which is no dtype that Towline moves; view it as uint8");
  }
  if (view.ndim < 0 || (view.ndim > 0 && view.shape == nullptr)) unfit("has no shape; send a dense array");

  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  Tensor tensor{.data = view.data == nullptr ? nullptr : static_cast<char*>(view.data) + view.byte_offset,
                .dtype = {view.code, static_cast<std::uint8_t>(view.bits * view.lanes)},
                .shape = Shape(view.shape, view.shape + view.ndim),
                .owner = std::shared_ptr<Managed>(managed,
                                                  [kept = storage.inc_ref().ptr()](Managed* held) {
                                                    courier::release([held, kept] {
                                                      if (held->deleter != nullptr) held->deleter(held);
                                                      Py_DECREF(kept);
                                                    });
                                                  }),
                .device = view.device_type == dlpack::kCuda ? view.device_id : kHost};
  for (std::int32_t axis = 0; view.strides != nullptr && axis < view.ndim; ++axis) {
    if (__builtin_mul_overflow(view.strides[axis], tensor.dtype.size(), &tensor.strides.emplace_back()) &&
        view.shape[axis] > 1) {
      unfit("has strides that reach outside any memory; send a dense array");
    }
  }
  return tensor;
}

Tensor from_exporter(nb::handle exporter, bool writable, nb::handle storage) {
  if (nb::isinstance<PythonTensor>(exporter)) {
    Tensor tensor = nb::cast<const PythonTensor&>(exporter).current();
    if (writable && tensor.read_only) read_only();
    return tensor;
  }
  if (nb::isinstance<OnStream>(exporter)) {
    const auto& given = nb::cast<const OnStream&>(exporter);
    Tensor tensor = from_exporter(given.exporter, writable, storage);
    tensor.stream = {given.stream, given.device};
    return tensor;
  }
  if (PyCapsule_IsValid(exporter.ptr(), dlpack::Versioned::kName) != 0) {
    return from_capsule<dlpack::Versioned>(exporter, writable, storage);
  }
  if (PyCapsule_IsValid(exporter.ptr(), dlpack::Unversioned::kName) != 0) {
    return from_capsule<dlpack::Unversioned>(exporter, writable, storage);
  }
  if (PyObject_CheckBuffer(exporter.ptr()) != 0) return from_buffer(exporter, writable);
  unfit(
      "is neither a tensor (DLPack or the buffer protocol), a dict, list or tuple, nor None, bool, int, "
      "float or str; convert it to one of those");
}

// From the lowest byte of its elements to the highest, before any pages are chosen.
Range span_of(const Tensor& tensor) {
  std::uint64_t bytes = 0;
  if (const Outcome problem = attempt([&] { bytes = dense_bytes(tensor.dtype, tensor.shape); }))
    unfit("cannot be moved: ", problem->what());
  auto low = reinterpret_cast<std::uint64_t>(tensor.data);
  if (bytes == 0 || tensor.strides.empty()) return {low, bytes};
  std::uint64_t high = low + tensor.dtype.size();
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    std::int64_t reach = 0;
    std::uint64_t& bound = tensor.strides[axis] < 0 ? low : high;
    if (__builtin_mul_overflow(tensor.strides[axis], tensor.shape[axis] - 1, &reach) ||
        __builtin_add_overflow(bound, reach, &bound)) {
      unfit("has strides that reach outside any memory; send a dense array");
    }
  }
  return {low, high - low};
}

// `storage` is None, or (object, address, bytes).
void check_memory(const Tensor& tensor, bool writable, nb::handle storage, bool is_foreign) {
  const Range span = span_of(tensor);
  if (span.length == 0) return;
  if (!storage.is_none()) {
    const Range held{nb::cast<std::uint64_t>(storage[1]), nb::cast<std::uint64_t>(storage[2])};
    if (held.offset == 0 || !held.contains(span)) {
      unfit("does not fit in its storage, which has ", held.offset == 0 ? 0 : held.length,
            " bytes; restore the storage first, as FSDP's summon_full_params() or unshard() does");
    }
  }
  if (tensor.data == nullptr) unfit("points to no memory; allocate it first");
  if (tensor.device != kHost || !(is_foreign || pool_mappings::has_lost_memory())) return;
  if (is_accessible(span, writable)) return;
  if (writable && is_accessible(span, false)) read_only();
  unfit(
      "lies in memory that has been closed, cut short or left behind by a fork; keep it mapped, or copy it "
      "while it is");
}

Tensor from_leaf(const nb::tuple& leaf, bool writable) {
  const nb::object storage = leaf[5];
  Tensor tensor = from_exporter(leaf[1], writable, storage);
  if (const auto dtype = nb::cast<std::optional<std::string>>(leaf[2])) tensor.dtype = DType::parse(*dtype);
  check_memory(tensor, writable, storage, nb::cast<bool>(leaf[6]));
  if (const auto* pages = nb::cast<const PageList*>(leaf[3])) {
    tensor.pages = pages->indices;
    tensor.page_dim = pages->dim;
  }
  return tensor;
}

Error refusal(Code code, const std::string& name, nb::handle type, std::string_view problem) {
  return make_error(code, name.empty() ? "" : "at " + quote(name) + ": ", "an object of type ",
                    nb::type_name(type).c_str(), ' ', problem);
}

// Refuses what a call would refuse of an item, and gives exporters to stand for those that it has used up.
nb::list checked(const nb::bytes& metadata, const nb::list& leaves) {
  std::vector<Tensor> tensors = import_tensors(leaves, false);
  Manifest::of(tensors, {metadata.c_str(), metadata.size()});
  Layout::of(tensors);
  nb::list exporters;
  for (Tensor& tensor : tensors) exporters.append(PythonTensor{std::move(tensor)});
  return exporters;
}

// A list of integers, or a contiguous view of 64-bit ones.
std::vector<std::int64_t> indices_in(nb::handle given) {
  if (!PyMemoryView_Check(given.ptr())) return integers_of<std::int64_t>(given).value();
  const Py_buffer& view = *PyMemoryView_GET_BUFFER(given.ptr());
  const auto* first = static_cast<const std::int64_t*>(view.buf);
  return {first, first + view.len / view.itemsize};
}

}  // namespace

std::vector<Tensor> import_tensors(const nb::list& leaves, bool writable) {
  std::vector<Tensor> tensors;
  tensors.reserve(leaves.size());
  for (const nb::handle entry : leaves) {
    const auto leaf = nb::cast<nb::tuple>(entry);
    auto name = nb::cast<std::string>(leaf[0]);
    try {
      tensors.push_back(from_leaf(leaf, writable));
    } catch (const Error& error) {
      throw refusal(error.code(), name, leaf[4], error.what());
    }
    tensors.back().name = std::move(name);
  }
  return tensors;
}

Selection import_selection(const nb::list& entries) {
  Selection selection;
  for (const nb::handle entry : entries) {
    selection.push_back({static_cast<Index::Kind>(nb::cast<int>(entry[0])), nb::cast<std::int64_t>(entry[1]),
                         nb::cast<std::int64_t>(entry[2]), nb::cast<std::int64_t>(entry[3]),
                         integers_of<std::int64_t>(entry[4]).value()});
  }
  return selection;
}

void define_imports(nb::module_& module) {
  nb::class_<OnStream>(module, "OnStream").def(nb::init<nb::object, std::uintptr_t, int>());
  module.def("checked", checked);
  module.def("refuse",
             [](const std::string& name, nb::handle type, const std::string& problem, bool is_device) {
               throw refusal(is_device ? Code::kUnavailable : Code::kInvalidArgument, name, type, problem);
             });
  module.def("has_buffer", [](nb::handle value) { return PyObject_CheckBuffer(value.ptr()) != 0; });
  module.def("spare_stream", [](int device) {
    return without_gil(
        [&](const Interrupt& /*unused*/) { return cuda::driver().streams().spare_stream(device); });
  });
  nb::class_<PageList>(module, "PageList")
      .def("__init__", [](PageList* self, nb::handle indices, std::int64_t dim) {
        new (self) PageList{std::make_shared<std::vector<std::int64_t>>(indices_in(indices)), dim};
      });
}

}  // namespace towline::bindings
