// The commonest calls, done without running Python code. Each stands in for a Python method that
// does the same, and leaves to it whatever is unusual, errors included.
#include <nanobind/stl/string.h>

#include "bindings/jetty.hpp"
#include "device/direct/lease.hpp"

namespace softub::python {
namespace {

// A call's arguments, in the order of the method's parameters. Those not given are null.
using Arguments = std::array<PyObject*, 5>;
// Returns the result, or null to leave the call to Python.
using Attempt = PyObject* (*)(PyObject* self, const Arguments& arguments);

struct Shortcut {
  PyMethodDef method{};
  std::string name;
  std::string doc;
  // The leading parameters, which are all that the shortcut understands.
  std::vector<PyObject*> parameters;
  std::size_t positional = 0;
  std::size_t required = 0;
  PyObject* fallback = nullptr;

  bool arrange(PyObject* const* args, std::size_t count, PyObject* keywords, Arguments& out) const {
    if (count > positional) return false;
    for (std::size_t i = 0; i < count; ++i) out[i] = args[i];
    for (Py_ssize_t k = 0; keywords != nullptr && k < PyTuple_GET_SIZE(keywords); ++k) {
      const auto found = std::ranges::find(parameters, PyTuple_GET_ITEM(keywords, k));
      if (found == parameters.end() || out[found - parameters.begin()] != nullptr) return false;
      out[found - parameters.begin()] = args[count + k];
    }
    return count >= required ||
           std::find(out.begin(), out.begin() + required, nullptr) == out.begin() + required;
  }

  PyObject* fall_back(PyObject* self, PyObject* const* args, std::size_t count,
                      PyObject* keywords) const {
    const nb::object bound = nb::steal(PyMethod_New(fallback, self));
    if (!bound) return nullptr;
    return or_hang_at_exit([&] { return PyObject_Vectorcall(bound.ptr(), args, count, keywords); });
  }
};

template <Attempt attempt>
Shortcut* shortcut = nullptr;

template <Attempt attempt>
PyObject* call(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  Arguments arguments{};
  if (nb::inst_ready(self) && shortcut<attempt>->arrange(args, count, keywords, arguments)) {
    if (PyObject* result = attempt(self, arguments)) return result;
    if (PyErr_Occurred() != nullptr) return nullptr;
  }
  return shortcut<attempt>->fall_back(self, args, count, keywords);
}

template <Attempt attempt>
void install(nb::handle type, const char* name, std::initializer_list<const char*> parameters,
             std::size_t positional, std::size_t required) {
  auto* s = shortcut<attempt> =
      new Shortcut{.name = name, .positional = positional, .required = required};
  for (const char* parameter : parameters)
    s->parameters.push_back(PyUnicode_InternFromString(parameter));
  s->fallback = nb::getattr(type, name).release().ptr();
  s->doc = nb::cast<std::string>(
      nb::module_::import_("softub._core._shortcuts").attr("builtin_doc")(nb::handle(s->fallback)));
  s->method = {s->name.c_str(),
               reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call<attempt>)),
               METH_FASTCALL | METH_KEYWORDS, s->doc.c_str()};
  type.attr(name) =
      nb::steal(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &s->method));
}

// An argument that was left out is 0.
bool to_integer(PyObject* object, std::int64_t& value) {
  int overflow = 0;
  if (object != nullptr && !PyLong_CheckExact(object)) return false;
  value = object != nullptr ? PyLong_AsLongLongAndOverflow(object, &overflow) : 0;
  return overflow == 0;
}

// Calls copy(lease, address) if the range can be reached directly, in one piece.
template <typename Copy>
bool directly(PyObject* self, PyObject* offset_object, std::uint64_t size, Copy copy) {
  const Remote& remote = *nb::inst_ptr<Remote>(self);
  std::int64_t offset = 0;
  if (!remote.lease || size > Lease::chunk || remote.device->inherited() ||
      remote.device->injector().active() || !to_integer(offset_object, offset) ||
      !remote.covers(offset, size) || on_accelerator(remote.address)) {
    return false;
  }
  const std::uint64_t address = remote.address + offset;
  Lease::Outcome outcome{};
  if (size < long_copy) {
    outcome = copy(*remote.lease, address);
  } else {
    const std::shared_ptr<Lease> kept = remote.lease;
    const ReleaseGil unlocked;
    outcome = copy(*kept, address);
  }
  if (outcome != Lease::Outcome::done) return false;
  remote.device->count_direct(1, size);
  return true;
}

// Returns `self.name(opcode, data, offset)`, or null as an Attempt does.
nb::object call_method(PyObject* self, PyObject* name, Opcode opcode, PyObject* data,
                       PyObject* offset) {
  static PyObject* const zero = PyLong_FromLong(0);
  if (std::int64_t fits = 0; !to_integer(offset, fits)) return {};
  const nb::int_ number(static_cast<int>(opcode));
  const std::array<PyObject*, 4> args{self, number.ptr(), data, offset != nullptr ? offset : zero};
  return nb::steal(or_hang_at_exit(
      [&] { return PyObject_VectorcallMethod(name, args.data(), args.size(), nullptr); }));
}

nb::object as_request(PyObject* self, Opcode opcode, PyObject* data, PyObject* offset) {
  static PyObject* const name = PyUnicode_InternFromString("_call");
  return call_method(self, name, opcode, data, offset);
}

// As Pin::try_take, for a buffer that is no part of the segment.
[[gnu::always_inline]] inline bool take_apart(PyObject* self, PyObject* object, bool writable,
                                              Pin& pin) {
  return pin.try_take(object, writable) &&
         !nb::inst_ptr<Remote>(self)->may_hold({pin.data(), pin.size()});
}

// Whether `object` or the segment is on an accelerator, as far as that is quick to tell. The
// executor then takes less time than a Jetty. It would take lists that other paths refuse.
bool is_for_executor(PyObject* self, PyObject* object) {
  const Remote& remote = *nb::inst_ptr<Remote>(self);
  return remote.lease && !PyList_Check(object) &&
         (on_accelerator(remote.address) || Py_IS_TYPE(object, tensor_type));
}

PyObject* by_executor(PyObject* self, Opcode opcode, PyObject* data, PyObject* offset) {
  static PyObject* const name = PyUnicode_InternFromString("_execute");
  return call_method(self, name, opcode, data, offset).release().ptr();
}

PyObject* write(PyObject* self, const Arguments& a) {
  if (!nb::inst_ptr<Remote>(self)->lease) {
    return as_request(self, Opcode::write, a[0], a[1]) ? Py_NewRef(Py_None) : nullptr;
  }
  if (is_for_executor(self, a[0])) return by_executor(self, Opcode::write, a[0], a[1]);
  const auto write_bytes = [&](const void* data, std::size_t size) {
    const bool done = directly(self, a[1], size, [&](Lease& lease, std::uint64_t address) {
      return lease.write(address, static_cast<const std::byte*>(data), size);
    });
    return done ? Py_NewRef(Py_None) : nullptr;
  };
  if (PyBytes_CheckExact(a[0])) return write_bytes(PyBytes_AS_STRING(a[0]), PyBytes_GET_SIZE(a[0]));
  Pin data;
  return take_apart(self, a[0], false, data) ? write_bytes(data.data(), data.size()) : nullptr;
}

PyObject* read_into(PyObject* self, const Arguments& a) {
  if (is_for_executor(self, a[0])) return by_executor(self, Opcode::read, a[0], a[1]);
  Pin out;
  const bool done = take_apart(self, a[0], true, out) &&
                    directly(self, a[1], out.size(), [&](Lease& lease, std::uint64_t address) {
                      return lease.read(address, out.data(), out.size());
                    });
  return done ? Py_NewRef(Py_None) : nullptr;
}

PyObject* read(PyObject* self, const Arguments& a) {
  std::int64_t size = 0;
  if (!nb::inst_ptr<Remote>(self)->lease || !to_integer(a[0], size) ||
      static_cast<std::uint64_t>(size) > Lease::chunk) {
    return nullptr;
  }
  nb::object bytes = nb::steal(PyBytes_FromStringAndSize(nullptr, size));
  const bool done =
      bytes && directly(self, a[1], size, [&](Lease& lease, std::uint64_t address) {
        return lease.read(address, reinterpret_cast<std::byte*>(PyBytes_AS_STRING(bytes.ptr())),
                          size);
      });
  return done ? bytes.release().ptr() : nullptr;
}

PyObject* atomic(PyObject* self, Opcode opcode, PyObject* offset, PyObject* first,
                 PyObject* second) {
  std::array<std::int64_t, 2> operands{};
  std::uint64_t old = 0;
  if (!to_integer(first, operands[0]) || !to_integer(second, operands[1])) return nullptr;
  const bool done = directly(self, offset, sizeof old, [&](Lease& lease, std::uint64_t address) {
    return lease.atomic(opcode, {}, address, sizeof old, reinterpret_cast<std::byte*>(&operands),
                        reinterpret_cast<std::byte*>(&old));
  });
  if (done) return PyLong_FromUnsignedLongLong(old);

  std::int64_t at = 0;
  if (!to_integer(offset, at) || (nb::inst_ptr<Remote>(self)->address + at) % sizeof old != 0) {
    return nullptr;
  }
  static PyObject* const value = PyUnicode_InternFromString("value");
  const nb::object data = nb::steal(
      PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&operands), sizeof operands));
  const nb::object completion = data ? as_request(self, opcode, data.ptr(), offset) : nb::object();
  return completion ? PyObject_GetAttr(completion.ptr(), value) : nullptr;
}

PyObject* fetch_add(PyObject* self, const Arguments& a) {
  return atomic(self, Opcode::fetch_add, a[0], a[1], nullptr);
}

PyObject* compare_swap(PyObject* self, const Arguments& a) {
  return atomic(self, Opcode::compare_swap, a[0], a[2], a[1]);
}

PyTypeObject* remote_segment_type = nullptr;

template <Opcode opcode>
PyObject* post(PyObject* self, const Arguments& a) {
  JettyHandle& jetty = *nb::inst_ptr<JettyHandle>(self);
  std::int64_t offset = 0;
  Pin data;
  const bool signalled = a[4] != Py_False;
  if (signalled && a[4] != nullptr && a[4] != Py_True) return nullptr;
  if (!Py_IS_TYPE(a[0], remote_segment_type) || !nb::inst_ready(a[0]) || !jetty.reliable() ||
      !to_integer(a[2], offset) || !data.try_take(a[1], opcode == Opcode::read)) {
    return nullptr;
  }
  try {
    jetty.post(a[0], {std::move(data)}, offset, a[3] != nullptr ? a[3] : Py_None,
               {.opcode = opcode, .signalled = signalled, .is_shortcut = true});
  } catch (const Error&) {
    return nullptr;  // Python will meet the same refusal
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();  // it may have been posted, so Python must not try again
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  return Py_NewRef(Py_None);
}

}  // namespace

void bind_shortcuts(nb::module_& m) {
  m.def("install_shortcuts", [](Typed<"type[Remote]"> remote, Typed<"type[Jetty]"> jetty) {
    remote_segment_type = reinterpret_cast<PyTypeObject*>(remote.inc_ref().ptr());
    install<write>(remote, "write", {"data", "offset"}, 2, 1);
    install<read>(remote, "read", {"nbytes", "offset"}, 2, 1);
    install<read_into>(remote, "read_into", {"out", "offset"}, 2, 1);
    install<fetch_add>(remote, "fetch_add", {"offset", "value"}, 2, 2);
    install<compare_swap>(remote, "compare_swap", {"offset", "expected", "desired"}, 3, 3);
    install<post<Opcode::write>>(jetty, "post_write",
                                 {"remote", "data", "offset", "wr_id", "signalled"}, 3, 2);
    install<post<Opcode::read>>(jetty, "post_read",
                                {"remote", "out", "offset", "wr_id", "signalled"}, 3, 2);
  });
}

}  // namespace softub::python
