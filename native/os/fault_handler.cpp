#include "os/fault_handler.hpp"

#include <pthread.h>
#include <ucontext.h>

#include <array>
#include <atomic>
#include <cerrno>

#include "os/fault_chain.h"
#include "os/rebinding.hpp"

namespace softub {
namespace {

// Taken before anything is rebound.
struct Originals {
  decltype(&::sigaction) set_action = nullptr;
  decltype(&::signal) bsd_signal = nullptr;
  decltype(&::signal) sysv_signal = nullptr;
  decltype(&::pthread_sigmask) thread_mask = nullptr;
  decltype(&::sigprocmask) process_mask = nullptr;
} originals;

bool (*claim_touch)(const Touch&) = nullptr;
// A child of vfork() shares this memory, and resets its own handlers, as `subprocess` does.
pid_t handled_process = 0;

// The action that the program believes in. Handlers read and set it, so it has no lock: each new
// one takes the next slot.
std::array<struct sigaction, 16> program_actions;
std::atomic<std::size_t> actions_set{0};
std::atomic<struct sigaction*> program_action{program_actions.data()};

Rebinding& signal_rebinding() {
  static auto* const instance = new Rebinding;
  return *instance;
}

std::optional<bool> is_store([[maybe_unused]] const mcontext_t& machine) {
#if defined(__x86_64__)
  constexpr greg_t from_user = 4;
  constexpr greg_t write = 2;
  const greg_t code = machine.gregs[REG_ERR];
  if ((code & from_user) != 0) return (code & write) != 0;
#elif defined(__aarch64__)
  // One of the records after the registers has the exception's syndrome.
  struct Record {
    std::uint32_t magic;
    std::uint32_t size;
    std::uint64_t syndrome;
  };
  constexpr std::uint32_t syndrome_magic = 0x45535201;
  constexpr std::uint64_t write = 1 << 6;
  constexpr std::uint64_t cache_maintenance = 1 << 8;
  for (std::size_t at = 0; at + sizeof(Record) <= sizeof machine.__reserved;) {
    const auto& record = *reinterpret_cast<const Record*>(machine.__reserved + at);
    if (record.size == 0) break;
    if (record.magic == syndrome_magic) {
      return (record.syndrome & (write | cache_maintenance)) == write;
    }
    at += record.size;
  }
#endif
  return {};
}

void on_segv(int /*number*/, siginfo_t* info, void* context) {
  const int error = errno;
  const auto& thread = *static_cast<ucontext_t*>(context);
  const bool is_claimed = info->si_code == SEGV_ACCERR &&
                          claim_touch({static_cast<std::byte*>(info->si_addr),
                                       is_store(thread.uc_mcontext), &thread.uc_sigmask});
  errno = error;
  if (!is_claimed) pass_fault_on(program_action, originals.set_action, info, context);
}

int rebound_sigaction(int number, const struct sigaction* action, struct sigaction* old) {
  if (number != SIGSEGV || getpid() != handled_process) {
    return originals.set_action(number, action, old);
  }
  const struct sigaction* before = program_action;
  if (action != nullptr) {
    struct sigaction& slot = program_actions[++actions_set % program_actions.size()];
    slot = *action;
    before = program_action.exchange(&slot);
  }
  if (old != nullptr) *old = *before;
  return 0;
}

template <auto original, unsigned flags>
sighandler_t rebound_signal(int number, sighandler_t handler) {
  if (number != SIGSEGV || handler == SIG_ERR) return (originals.*original)(number, handler);
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = static_cast<int>(flags);
  rebound_sigaction(number, &action, &action);
  return action.sa_handler;
}

// The kernel ends a process whose thread faults with the signal blocked.
template <auto original>
int rebound_mask(int how, const sigset_t* signals, sigset_t* old) {
  if (signals == nullptr || how == SIG_UNBLOCK) return (originals.*original)(how, signals, old);
  sigset_t others = *signals;
  sigdelset(&others, SIGSEGV);
  return (originals.*original)(how, &others, old);
}

}  // namespace

void prepare_fault_handler() {
  if (claim_touch != nullptr) return;
  originals = {::sigaction, ::signal, ::__sysv_signal, ::pthread_sigmask, ::sigprocmask};
  const auto function = [](const char* name, auto* original, auto* replacement) {
    return Rebinding::Function{name, reinterpret_cast<void*>(original),
                               reinterpret_cast<void*>(replacement)};
  };
  signal_rebinding().plan(std::array{
      function("sigaction", originals.set_action, &rebound_sigaction),
      function("signal", originals.bsd_signal, &rebound_signal<&Originals::bsd_signal, SA_RESTART>),
      // What signal() is in a program that was compiled as strict ISO C.
      function("__sysv_signal", originals.sysv_signal,
               &rebound_signal<&Originals::sysv_signal, SA_RESETHAND | SA_NODEFER>),
      function("pthread_sigmask", originals.thread_mask, &rebound_mask<&Originals::thread_mask>),
      function("sigprocmask", originals.process_mask, &rebound_mask<&Originals::process_mask>)});
}

void install_fault_handler(bool (*claim)(const Touch&)) {
  if (claim_touch != nullptr) return;
  claim_touch = claim;
  handled_process = getpid();
  struct sigaction action{};
  action.sa_sigaction = on_segv;
  // The program's handler may be there to report that the stack has overflowed.
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  sigfillset(&action.sa_mask);
  originals.set_action(SIGSEGV, &action, program_action);
  signal_rebinding().apply();
}

void inherit_fault_handler() { handled_process = getpid(); }

}  // namespace softub
