// Running Python from inside a call that has released the GIL.
#pragma once

#include "bindings/common.hpp"

namespace softub::python {

// Unlike nanobind's, it is safe on a daemon thread while Python exits.
class HoldGil {
 public:
  HoldGil() = default;
  HoldGil(const HoldGil&) = delete;
  HoldGil& operator=(const HoldGil&) = delete;
  ~HoldGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = or_hang_at_exit(PyGILState_Ensure);
};

// Throws what a handler raises.
inline void run_signal_handlers() {
  const HoldGil gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Calls Python from between two packets. A device's lock may be held, so the collector must not
// run: it might close one of that device's Jetties.
template <typename... Args>
nb::object call_back(nb::handle function, Args&&... args) {
  const auto restore = [](const int* was_enabled) {
    if (*was_enabled != 0) PyGC_Enable();
  };
  const int was_enabled = PyGC_Disable();
  const std::unique_ptr<const int, decltype(restore)> scope(&was_enabled, restore);
  return function(std::forward<Args>(args)...);
}

}  // namespace softub::python
