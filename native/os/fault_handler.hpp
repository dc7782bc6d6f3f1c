// A SIGSEGV handler that stays in front of the program's, whenever those are installed.
//
// Once it is in, sigaction() and signal() for SIGSEGV only set the action that it passes faults on
// to, and threads cannot block SIGSEGV. The caller serialises these calls.
#pragma once

#include <csignal>
#include <cstddef>
#include <optional>

namespace softub {

struct Touch {
  const std::byte* address = nullptr;
  // Empty where the kernel does not say, as in some emulators.
  std::optional<bool> writing;
  // The signals that its thread had blocked. In the handler, all are.
  const sigset_t* blocked = nullptr;
};

// Does the part of the work that a forked child cannot. It changes nothing in the process.
void prepare_fault_handler();
// After that. If `claim` returns true, the access is tried again. Only the first call counts.
void install_fault_handler(bool (*claim)(const Touch&));
// In a forked child.
void inherit_fault_handler();

}  // namespace softub
