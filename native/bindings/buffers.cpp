#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/common.hpp"
#include "device/window/window.hpp"

namespace softub::python {
namespace {

// As torch names it.
std::string device_of(const std::byte* memory) {
  return on_accelerator(memory) ? "cuda:" + std::to_string(accelerator_number(memory)) : "cpu";
}

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Buffer& buffer = *nb::inst_ptr<Buffer>(self);
  if (on_accelerator(buffer.bytes.data())) {
    view->obj = nullptr;
    PyErr_SetString(PyExc_TypeError,
                    "a CPU cannot load from GPU memory; copy it to the host first");
    return -1;
  }
  return PyBuffer_FillInfo(view, self, buffer.bytes.data(), std::ssize(buffer.bytes),
                           buffer.writable ? 0 : 1, flags);
}

PyTypeObject* buffer_type = nullptr;

Buffer borrow(nb::handle object, bool writable, bool lasting = false, bool anywhere = false) {
  Accelerated accelerated;
  Pin pin = Pin::view(object, writable, lasting, anywhere ? &accelerated : nullptr);
  if (lasting) pin.keep_shared();
  const ByteSpan bytes(pin.data(), pin.size());
  return {.pin = std::move(pin),
          .bytes = bytes,
          .writable = writable,
          .stream = accelerated.last_stream};
}

// Numbers the element types and shapes that it meets, up to a few.
class LayoutNumbers {
 public:
  static constexpr int unknown = -1;

  int of(const FoundTensor& tensor) {
    constexpr std::size_t most = 32;
    const auto found = std::ranges::find_if(known_, [&](const auto& each) {
      return each.first == tensor.element && std::ranges::equal(each.second, tensor.shape);
    });
    const auto number = static_cast<int>(found - known_.begin());
    if (found != known_.end()) return number;
    if (known_.size() == most) return unknown;
    known_.emplace_back(tensor.element, std::vector(tensor.shape.begin(), tensor.shape.end()));
    return number;
  }

 private:
  std::vector<std::pair<std::uint32_t, std::vector<std::int64_t>>> known_;
};

// For thousands of buffers anywhere. With each comes a number that CUDA tensors share if they have
// one element type and shape.
auto borrow_many(const Typed<"list[typing.Any]", nb::list>& given, bool writable) {
  std::tuple<std::vector<Buffer>, std::vector<int>> all;
  auto& [buffers, layouts] = all;
  // A copy, since converting a buffer runs Python code, which could change the list.
  const nb::tuple objects(given);
  buffers.reserve(objects.size());
  Placements placements;
  LayoutNumbers numbers;
  for (const nb::handle object : objects) {
    const bool is_tensor = Py_IS_TYPE(object.ptr(), tensor_type);
    const auto found = is_tensor ? find_tensor(object.ptr(), placements) : std::nullopt;
    buffers.push_back(found ? Buffer{.pin = Pin::at(object, found->bytes),
                                     .bytes = found->bytes,
                                     .writable = writable,
                                     .stream = found->stream}
                            : borrow(object, writable, false, true));
    layouts.push_back(found ? numbers.of(*found) : LayoutNumbers::unknown);
  }
  return all;
}

// The caller must know that the range is mapped.
Buffer at_address(std::uintptr_t address, std::size_t size, bool writable) {
  return {{}, nullptr, {reinterpret_cast<std::byte*>(address), size}, writable};
}

Buffer allocate(std::size_t size) {
  std::shared_ptr<SharedMemory> shared;
  {
    const ReleaseGil unlocked;
    shared = std::make_shared<SharedMemory>("softub-segment", size);
  }
  return {{}, shared, {shared->mapping.data(), size}, true};
}

// A bytes object that is filled through the Buffer before anyone else sees it, which saves a copy.
Typed<"tuple[bytes, Buffer]", nb::tuple> blank_bytes(std::size_t size) {
  const nb::object bytes =
      nb::steal(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
  if (!bytes) throw nb::python_error();
  Buffer buffer = borrow(bytes, false);
  buffer.writable = true;
  return nb::make_tuple(bytes, std::move(buffer));
}

}  // namespace

Pin Pin::take(nb::handle object, bool writable, bool lasting, Accelerated* accelerated) {
  Pin pin = view(object, writable, lasting, accelerated);
  const ByteSpan bytes(pin.data(), pin.size());
  if (is_in_window(bytes)) pin.loan_ = borrow_from_window(bytes, writable, pin.pages_);
  return pin;
}

void Pin::keep_shared() {
  if (!is_in_window({data(), size()})) return;
  const WindowPart part = find_window({data(), size()});
  if (part.window) pages_ = part.window->keep_shared(part.range);
}

Pin Pin::at(nb::handle owner, ByteSpan bytes) {
  Pin pin;
  PyBuffer_FillInfo(&pin.view_, owner.ptr(), bytes.data(), std::ssize(bytes), 0, PyBUF_SIMPLE);
  return pin;
}

Pin Pin::view(nb::handle object, bool writable, bool lasting, Accelerated* accelerated) {
  const auto following = [&](nb::handle owner, ByteSpan bytes, std::uintptr_t stream) {
    if (accelerated == nullptr) {
      throw nb::type_error(("this takes host memory only, and the buffer is on " +
                            device_of(bytes.data()) + "; copy it to the CPU first")
                               .c_str());
    }
    accelerated->follow(bytes.data(), stream);
    return at(owner, bytes);
  };
  if (Py_IS_TYPE(object.ptr(), tensor_type) && accelerated != nullptr && !lasting) {
    if (const auto found = find_tensor(object.ptr(), accelerated->placements)) {
      return following(object, found->bytes, found->stream);
    }
  } else if (Py_IS_TYPE(object.ptr(), buffer_type)) {
    const Buffer& buffer = *nb::inst_ptr<Buffer>(object);
    if (on_accelerator(buffer.bytes.data()) && (buffer.writable || !writable)) {
      return following(object, buffer.bytes, buffer.stream);
    }
  }
  if (Pin pin; pin.try_view(object.ptr(), writable)) return pin;
  // The Location holds the memory's owner.
  const nb::object found = call_python("softub._core._buffers", "locate", object,
                                       nb::bool_(writable), nb::bool_(lasting));
  const ByteSpan bytes(reinterpret_cast<std::byte*>(nb::cast<std::uintptr_t>(found[0])),
                       nb::cast<std::size_t>(found[1]));
  return on_accelerator(bytes.data()) ? following(found, bytes, nb::cast<std::uintptr_t>(found[3]))
                                      : at(found, bytes);
}

void bind_buffers(nb::module_& m) {
  static const std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {0, nullptr}}};
  nb::class_<Buffer> buffer(m, "Buffer", nb::type_slots(slots.data()));
  buffer_type = reinterpret_cast<PyTypeObject*>(buffer.ptr());
  buffer
      .def_static("borrow", borrow, "object"_a.none(), "writable"_a, "lasting"_a = false,
                  "anywhere"_a = false)
      .def_static("borrow_many", borrow_many, "objects"_a, "writable"_a)
      .def_static("at", at_address, "address"_a, "size"_a, "writable"_a = true)
      .def_static("allocate", allocate)
      .def_static("blank_bytes", blank_bytes)
      .def_static(
          "pinned", [](nb::handle device, std::size_t size)->Typed<"Buffer", nb::object> {
            return call_python("softub._core._accelerator", "pinned", device, nb::int_(size));
          },
          "device"_a, "size"_a)
      .def(
          "view", [](nb::handle self)->Typed<"memoryview", nb::object> {
            PyObject* view = PyMemoryView_FromObject(self.ptr());
            if (view == nullptr) throw nb::python_error();
            return nb::steal(view);
          })
      .def(
          "populate",
          [](const Buffer& self, std::size_t offset, std::size_t size) {
            if (!self.shared || offset >= self.bytes.size()) return;
            const ReleaseGil unlocked;
            populate(&self.bytes[offset], std::min(size, self.bytes.size() - offset), true);
          },
          "offset"_a, "size"_a)
      .def_prop_ro("on_accelerator",
                   [](const Buffer& self) { return on_accelerator(self.bytes.data()); })
      .def_prop_ro("device",
                   [](const Buffer& self) { return nb::str(device_of(self.bytes.data()).c_str()); })
      .def_ro("stream", &Buffer::stream)
      .def_ro("writable", &Buffer::writable)
      .def_prop_ro("is_cached", [](const Buffer& self) { return can_fault(self.bytes); })
      .def_prop_ro("size", [](const Buffer& self) { return self.bytes.size(); })
      .def_prop_ro("fileno",
                   [](const Buffer& self) { return self.shared ? self.shared->file.get() : -1; })
      .def_prop_ro("address", [](const Buffer& self) {
        return reinterpret_cast<std::uintptr_t>(self.bytes.data());
      });
}

}  // namespace softub::python
