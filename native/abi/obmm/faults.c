#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <unistd.h>

#include "../../os/fault_chain.h"
#include "keeper.h"
#include "map.h"
#include "mappings.h"

static struct sigaction earlier;

static void explain(uintptr_t address) {
  obmm_lock();
  const struct obmm_mapping* mapping = obmm_mapping_at(address);
  const enum obmm_right held = mapping != NULL ? *obmm_right_at(mapping, address) : kUnmapped;
  if (held == kNone || held == kRead) {
    const uintptr_t page = address - address % mapping->granule;
    obmm_say("strict OBMM: %s offset %#" PRIx64 " of /dev/obmm_shmdev%" PRIu64
             ", where this process holds %s. First call obmm_set_ownership(fd, %#" PRIxPTR
             ", %#" PRIxPTR ", %s",
             held == kRead ? "a store to" : "an access to",
             mapping->offset + (address - mapping->start), mapping->id,
             held == kRead ? "PROT_READ" : "PROT_NONE", page, page + mapping->granule,
             held == kRead ? "PROT_WRITE)" : "PROT_READ) to load, or with PROT_WRITE to store");
  }
  obmm_unlock();
}

static void on_fault(int number, siginfo_t* info, void* context) {
  (void)number;
  const int error = errno;
  if (info->si_code == SEGV_ACCERR && obmm_may_overlap(info->si_addr, 1)) {
    explain((uintptr_t)info->si_addr);
  }
  errno = error;
  pass_fault_on(&earlier, sigaction, info, context);
}

// Only once: a handler that the program installs later may pass faults on to this one.
void obmm_explain_faults(void) {
  static bool installed;
  if (installed) return;
  installed = true;
  sigaction(SIGSEGV, NULL, &earlier);
  struct sigaction action = earlier;
  action.sa_sigaction = on_fault;
  action.sa_flags = (action.sa_flags | SA_SIGINFO) & ~SA_RESETHAND;
  sigaction(SIGSEGV, &action, NULL);
}
