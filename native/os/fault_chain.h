// Passing a SIGSEGV on to the action that softub's handler stands in front of. It is C, since the
// preloaded library shares it.
#pragma once

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

// Does what the kernel would have done with `next`. `set_action` is the real sigaction().
static inline void pass_fault_on(struct sigaction* next,
                                 int (*set_action)(int, const struct sigaction*, struct sigaction*),
                                 siginfo_t* info, void* context) {
  struct sigaction action = *next;
  const int was_sent = info->si_code <= 0;
  if (action.sa_handler == SIG_IGN && was_sent) return;
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
    // A fault comes again on return, so that a core dump shows it. A signal that was sent does not.
    action.sa_handler = SIG_DFL;
    set_action(SIGSEGV, &action, NULL);  // NOLINT(modernize-use-nullptr): this is C too
    if (was_sent) (void)raise(SIGSEGV);
    return;
  }
  if ((action.sa_flags & SA_RESETHAND) != 0) next->sa_handler = SIG_DFL;
  if ((action.sa_flags & SA_NODEFER) == 0) sigaddset(&action.sa_mask, SIGSEGV);
  sigorset(&action.sa_mask, &action.sa_mask, &((ucontext_t*)context)->uc_sigmask);
  syscall(SYS_rt_sigprocmask, SIG_SETMASK, &action.sa_mask, NULL, _NSIG / 8);
  if ((action.sa_flags & SA_SIGINFO) != 0) {
    action.sa_sigaction(SIGSEGV, info, context);
  } else {
    action.sa_handler(SIGSEGV);
  }
}
