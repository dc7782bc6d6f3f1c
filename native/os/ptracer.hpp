// Yama's ptrace_scope of 1 keeps process_vm_writev from all but a process's ancestors.
#pragma once

#include <sys/types.h>

namespace softub {

// Lets `peer` copy to and from this process, and returns whether the kernel has agreed.
//
// Yama takes one process, and admits its descendants too. So for several peers it is given their
// nearest common ancestor, if that is this user's. Otherwise the earlier ones keep their place.
bool permit_ptracer(pid_t peer);

}  // namespace softub
