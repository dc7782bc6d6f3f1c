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

}  // namespace softub::python
