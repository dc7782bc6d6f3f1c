// System calls that `os` lacks, at least in a Python built against old headers, such as conda's.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "bindings/common.hpp"
#include "os/socket_table.hpp"

namespace softub::python {
namespace {

long or_os_error(long result) {
  if (result >= 0) return result;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

}  // namespace

void bind_system(nb::module_& m) {
  m.def("memfd_create",
        [](const char* name) { return or_os_error(memfd_create(name, MFD_CLOEXEC)); });
  m.def("pidfd_open", [](pid_t pid) { return or_os_error(syscall(SYS_pidfd_open, pid, 0)); });
  nb::enum_<Owner>(m, "Owner")
      .value("THIS_USER", Owner::this_user)
      .value("OTHER_USER", Owner::other_user)
      .value("NOBODY", Owner::nobody)
      .value("UNKNOWN", Owner::unknown);
  m.def("owner_of_tcp_peer",
        [](int socket, bool accepted) { return SocketTable(socket).owner_of_peer(accepted); });
}

}  // namespace softub::python
