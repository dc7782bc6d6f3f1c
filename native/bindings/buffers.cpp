#include "bindings/common.hpp"

namespace softub::python {
namespace {

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Buffer& buffer = *nb::inst_ptr<Buffer>(self);
  return PyBuffer_FillInfo(view, self, buffer.bytes.data(), std::ssize(buffer.bytes),
                           buffer.writable ? 0 : 1, flags);
}

Buffer borrow(nb::handle object, bool writable, bool lasting = false) {
  Pin pin = Pin::view(object, writable, lasting);
  const ByteSpan bytes(pin.data(), pin.size());
  return {std::move(pin), nullptr, bytes, writable};
}

// The caller must know that the range is mapped.
Buffer at_address(std::uintptr_t address, std::size_t size) {
  return {{}, nullptr, {reinterpret_cast<std::byte*>(address), size}, true};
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

Pin Pin::take(nb::handle object, bool writable, bool lasting) {
  Pin pin = view(object, writable, lasting);
  const ByteView bytes(pin.data(), pin.size());
  if (is_cached(bytes)) pin.pages_ = pin_cached(bytes, writable);
  return pin;
}

Pin Pin::view(nb::handle object, bool writable, bool lasting) {
  Pin pin;
  if (pin.try_view(object.ptr(), writable)) return pin;
  const nb::object found = call_python("softub._core._buffers", "locate", object,
                                       nb::bool_(writable), nb::bool_(lasting));
  // The view holds the Location, and so the memory's owner.
  PyBuffer_FillInfo(&pin.view_, found.ptr(),
                    reinterpret_cast<void*>(nb::cast<std::uintptr_t>(found.attr("address"))),
                    nb::cast<Py_ssize_t>(found.attr("size")), 0, PyBUF_SIMPLE);
  return pin;
}

void bind_buffers(nb::module_& m) {
  static const std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {0, nullptr}}};
  nb::class_<Buffer>(m, "Buffer", nb::type_slots(slots.data()))
      .def_static("borrow", borrow, "object"_a.none(), "writable"_a, "lasting"_a = false)
      .def_static("at", at_address)
      .def_static("allocate", allocate)
      .def_static("blank_bytes", blank_bytes)
      .def(
          "view", [](nb::handle self)->Typed<"memoryview", nb::object> {
            return nb::steal(PyMemoryView_FromObject(self.ptr()));
          })
      .def_prop_ro("is_cached", [](const Buffer& self) { return is_cached(self.bytes); })
      .def_prop_ro("size", [](const Buffer& self) { return self.bytes.size(); })
      .def_prop_ro("fileno",
                   [](const Buffer& self) { return self.shared ? self.shared->file.get() : -1; })
      .def_prop_ro("address", [](const Buffer& self) {
        return reinterpret_cast<std::uintptr_t>(self.bytes.data());
      });
}

}  // namespace softub::python
