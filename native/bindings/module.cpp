#include <cmath>
#include <system_error>

#include "bindings/common.hpp"

namespace softub::python {
namespace {

void raise_error(const char* function, nb::handle kind, const char* message) {
  const nb::object error = call_python("softub._base._errors", function, kind, nb::cast(message));
  PyErr_SetObject(error.type().ptr(), error.ptr());
}

const char* exception_name(Error::Kind kind) {
  switch (kind) {
    case Error::closed:
    case Error::inherited:
      return "Closed";
    case Error::setting:
      return "InvalidSetting";
    case Error::limit:
      return "LimitReached";
    case Error::unsupported:
      return "Unsupported";
    case Error::failed:
      return "RequestFailed";
    case Error::in_use:
    case Error::invalid:
      break;
  }
  return "ValueError";
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise_error("from_refusal", nb::make_tuple(exception_name(error.kind), error.cause.c_str()),
                error.what());
  } catch (const AcceleratorError& error) {
    raise_error("from_refusal",
                nb::make_tuple(error.out_of_memory ? "OutOfMemory" : "AcceleratorError", ""),
                error.what());
  } catch (const std::system_error& error) {
    raise_error("from_errno", nb::int_(error.code().value()), error.what());
  }
}

}  // namespace

bool wait_interruptibly(Device& device, std::optional<double> seconds,
                        const std::function<bool(Guard&, Instant)>& attempt,
                        const std::function<bool()>& confirm) {
  using Seconds = std::chrono::duration<double>;
  constexpr Seconds slice = 50ms;
  // Counted down, because a deadline could lie beyond what an Instant can tell from the past.
  Seconds left(seconds.value_or(INFINITY));
  while (true) {
    bool done = false;
    {
      const ReleaseGil unlocked;
      Guard guard = device.lock();
      const Instant start = device.driver().now();
      done = attempt(guard, start + std::chrono::ceil<Duration>(std::min(left, slice)));
      if (seconds) left -= device.driver().now() - start;
    }
    if (done && (!confirm || confirm())) return true;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (left <= Duration::zero()) return false;
  }
}

}  // namespace softub::python

NB_MODULE(_native, m) {
  using namespace softub::python;
  // Objects that a program keeps until it exits are not leaks.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  bind_buffers(m);
  bind_system(m);
  bind_device(m);
  bind_remote(m);
  bind_accelerator(m);
  bind_dlpack(m);
  bind_completion(m);
  bind_collector(m);
  bind_receives(m);
  bind_jetty(m);
  bind_plan(m);
  bind_executor(m);
  bind_store(m);
  bind_mailbox(m);
  bind_shortcuts(m);
  bind_network(m);
  bind_nic(m);
  bind_capture(m);
  bind_communicator(m);
  bind_pairs(m);
  bind_range_server(m);
  bind_runner(m);
  bind_window(m);
}
