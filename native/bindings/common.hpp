#pragma once

#include <unistd.h>

#include <functional>
#include <memory>
#include <optional>

#include "bindings/accelerator.hpp"
#include "bindings/typed.hpp"
#include "device/device.hpp"
#include "device/memory/overlap.hpp"
#include "device/window/directory.hpp"

namespace softub::python {

using namespace nb::literals;

struct DeviceHandle;

void bind_buffers(nb::module_& m);
void bind_accelerator(nb::module_& m);
void bind_dlpack(nb::module_& m);
void bind_device(nb::module_& m);
void bind_remote(nb::module_& m);
void bind_control(nb::module_& m, nb::class_<DeviceHandle>& device);
void bind_key(nb::module_& m, nb::class_<DeviceHandle>& device);
void bind_completion(nb::module_& m);
void bind_collector(nb::module_& m);
void bind_receives(nb::module_& m);
void bind_jetty(nb::module_& m);
void bind_plan(nb::module_& m);
void bind_executor(nb::module_& m);
void bind_mailbox(nb::module_& m);
void bind_store(nb::module_& m);
void bind_shortcuts(nb::module_& m);
void bind_capture(nb::module_& m);
void bind_network(nb::module_& m);
void bind_nic(nb::module_& m);
void bind_communicator(nb::module_& m);
void bind_pairs(nb::module_& m);
void bind_range_server(nb::module_& m);
void bind_runner(nb::module_& m);
void bind_system(nb::module_& m);
void bind_window(nb::module_& m);

// For a C function that may take the GIL. If Python is exiting, it ends a daemon thread there by
// unwinding, which would abort in a destructor or drop references without the GIL.
// A catch would abort too, inside another. Inlined in a destructor, it might be skipped.
template <typename Call>
[[gnu::noinline]] auto or_hang_at_exit(Call call) {
  struct Hang {
    ~Hang() {
      while (!returned) pause();
    }
    bool returned = false;
  } hang;
  auto result = call();
  hang.returned = true;
  return result;
}

// Calls a function of a module. No reference is held where an exiting Python may end the thread.
template <typename... Handles>
nb::object call_python(const char* module, const char* function, const Handles&... arguments) {
  const std::string format(sizeof...(arguments), 'O');
  PyObject* result = or_hang_at_exit([&]() -> PyObject* {
    PyObject* home = PyImport_ImportModule(module);
    if (home == nullptr) return nullptr;
    PyObject* value = PyObject_CallMethod(home, function, format.c_str(), arguments.ptr()...);
    Py_DECREF(home);
    return value;
  });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// Lets other Python threads run. The device's lock may be taken with or without the GIL, but the
// GIL is never taken with that lock, so declare a Guard after this.
class ReleaseGil {
 public:
  explicit ReleaseGil(bool wanted = true) : state_(wanted ? PyEval_SaveThread() : nullptr) {}
  ReleaseGil(const ReleaseGil&) = delete;
  ReleaseGil& operator=(const ReleaseGil&) = delete;
  ~ReleaseGil() {
    if (state_ != nullptr) or_hang_at_exit([&] { return PyEval_RestoreThread(state_), 0; });
  }

 private:
  PyThreadState* state_;
};

// A copy this long is worth releasing the GIL for.
inline constexpr std::size_t long_copy = 64 << 10;

// Calls attempt(guard, until) without the GIL until it returns true or `seconds` have passed, in
// slices between which signal handlers run. It goes on if confirm(), which has the GIL, says no.
bool wait_interruptibly(Device& device, std::optional<double> seconds,
                        const std::function<bool(Guard&, Instant)>& attempt,
                        const std::function<bool()>& confirm = {});

// For `memory` that is in a window: where a device can use it, while `keep` lives.
std::byte* borrow_from_window(ByteSpan memory, bool writable, std::shared_ptr<void>& keep);

// Keeps a Python buffer in place, if it is contiguous in C order. It must be destroyed with the
// GIL.
class Pin {
 public:
  Pin() = default;
  Pin(Pin&& other) noexcept
      : view_(std::exchange(other.view_, {})),
        pages_(std::move(other.pages_)),
        loan_(std::exchange(other.loan_, {})) {}
  Pin& operator=(Pin other) noexcept {
    std::swap(view_, other.view_);
    std::swap(pages_, other.pages_);
    std::swap(loan_, other.loan_);
    return *this;
  }
  ~Pin() {
    pages_.reset();
    PyBuffer_Release(&view_);
  }

  // False, with no Python error left set, unless the object has such a buffer ready for use.
  bool try_take(PyObject* object, bool writable) {
    return try_view(object, writable) && !is_in_window({data(), size()});
  }
  // Also takes a window, and what softub._core._buffers can locate. That raises for the
  // rest. `lasting` is for memory that stays in use after the call returns. Only a call that gives
  // `accelerated` takes an accelerator's memory.
  static Pin take(nb::handle object, bool writable, bool lasting = false,
                  Accelerated* accelerated = nullptr);
  // The same, but a window's pages are left as they are.
  static Pin view(nb::handle object, bool writable, bool lasting = false,
                  Accelerated* accelerated = nullptr);

  // If it is in a window that shows its Home's own pages, keeps that so.
  void keep_shared();

  // Of memory that `owner` keeps allocated.
  static Pin at(nb::handle owner, ByteSpan bytes);

  std::byte* data() const { return loan_ != nullptr ? loan_ : static_cast<std::byte*>(view_.buf); }
  std::size_t size() const { return view_.len; }

 private:
  // Python objects are pointers, not data. A record's field names lie between colons.
  static bool holds_objects(const char* format) {
    for (bool in_name = false; *format != '\0'; ++format) {
      if (*format == ':') in_name = !in_name;
      if (*format == 'O' && !in_name) return true;
    }
    return false;
  }

  bool try_view(PyObject* object, bool writable) {
    if (Py_IS_TYPE(object, tensor_type)) return false;
    const int flags = PyBUF_C_CONTIGUOUS | (writable ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(object, &view_, flags | PyBUF_FORMAT) == 0) {
      if (view_.format == nullptr || !holds_objects(view_.format)) return true;
      PyBuffer_Release(&view_);
      return false;
    }
    PyErr_Clear();
    view_ = {};
    return false;
  }

  Py_buffer view_{};
  std::shared_ptr<void> pages_;
  std::byte* loan_ = nullptr;
};

// Flat bytes that stay in place: someone else's buffer, or new memory.
struct Buffer {
  Pin pin;
  std::shared_ptr<SharedMemory> shared;
  ByteSpan bytes;
  bool writable = false;
  // Pinned memory, or an accelerator's.
  std::shared_ptr<std::byte> memory;
  // Of an accelerator's: whether it is all of an allocation, and the stream that it follows.
  bool is_allocated = false;
  std::uintptr_t stream = 0;
};

struct DeviceHandle {
  // Makes `events`. That takes a descriptor, so a simulated device does it only when asked.
  const std::shared_ptr<AsyncEvents>& listen();

  std::shared_ptr<Device> device;
  std::shared_ptr<AsyncEvents> events;
  SharedKey key;
  PortRange ports;
};

struct KeyHandle {
  SharedKey key;
};

// An imported segment or Jetty.
struct Remote {
  // Throws if it, or its device, is closed.
  const std::shared_ptr<Target>& open_target() const;
  bool covers(std::int64_t offset, std::uint64_t length) const {
    return offset >= 0 && std::cmp_less_equal(offset, size) && length <= size - offset;
  }
  // Throws if the request needs a CPU's loads, and either end is an accelerator's memory.
  void check_supported(Opcode opcode, bool reduces, const std::byte* local) const {
    if (on_accelerator(address) || on_accelerator(local)) refuse_unless_copy(opcode, reduces);
  }
  static void refuse_unless_copy(Opcode opcode, bool reduces);
  // False if `local` is certainly no part of the segment. See OverlapCheck.
  bool may_hold(ByteView local) const {
    const auto start = reinterpret_cast<std::uintptr_t>(local.data());
    return (home_is_here && start < address + size && address < start + local.size()) ||
           may_be_alias(local);
  }

  std::shared_ptr<Device> device;
  std::shared_ptr<Target> target;
  // A TokenID or a Jetty id.
  std::uint32_t id = 0;
  std::uint32_t token_value = 0;
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  // As its ticket states them.
  std::uint8_t rights = 0;
  // Whether its Home is a device of this process.
  bool home_is_here = false;
  // Set once the import is connected, if it is direct.
  std::shared_ptr<Lease> lease;
};

inline ByteView view_of(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

template <typename CounterSet>
CounterDict to_dict(const CounterSet& counters) {
  nb::dict result;
  counters.for_each([&](const char* name, std::uint64_t value) { result[name] = value; });
  return result;
}

inline nb::int_ to_int(Eid eid) {
  return nb::int_(nb::int_(eid.high) << nb::int_(64) | nb::int_(eid.low));
}

inline Eid to_eid(nb::handle number) {
  return {nb::cast<std::uint64_t>(number >> nb::int_(64)),
          PyLong_AsUnsignedLongLongMask(number.ptr())};
}

}  // namespace softub::python
