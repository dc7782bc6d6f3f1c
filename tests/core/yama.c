// Yama with a ptrace_scope of 1, for a kernel without it. A process's PR_SET_PTRACER is kept in
// the file $YAMA/<its pid>.
#define _GNU_SOURCE
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static long number_in(const char* path, const char* format) {
  long number = 0;
  char row[256];
  FILE* file = fopen(path, "r");
  while (file != NULL && fgets(row, sizeof row, file) != NULL) sscanf(row, format, &number);
  if (file != NULL) fclose(file);
  return number;
}

static int descends(long pid, long ancestor) {
  char path[64];
  while (pid > 0 && pid != ancestor) {
    snprintf(path, sizeof path, "/proc/%ld/status", pid);
    pid = number_in(path, "PPid: %ld");
  }
  return pid > 0;
}

static int may_trace(pid_t target) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%d", getenv("YAMA"), target);
  const long tracer = number_in(path, "%ld");
  if (descends(target, getpid()) || tracer == -1 || descends(getpid(), tracer)) return 1;
  errno = EPERM;
  return 0;
}

int prctl(int option, ...) {
  va_list list;
  long with[4];
  va_start(list, option);
  for (int i = 0; i < 4; ++i) with[i] = va_arg(list, long);
  va_end(list);
  if (option != PR_SET_PTRACER) {
    return syscall(SYS_prctl, option, with[0], with[1], with[2], with[3]);
  }
  char path[4096];
  snprintf(path, sizeof path, "%s/%d", getenv("YAMA"), getpid());
  FILE* file = fopen(path, "w");
  fprintf(file, "%ld\n", with[0]);
  return fclose(file);
}

#define CHECKED(name)                                                                             \
  ssize_t name(pid_t pid, const struct iovec* local, unsigned long locals,                        \
               const struct iovec* remote, unsigned long remotes, unsigned long flags) {          \
    return may_trace(pid) ? syscall(SYS_##name, pid, local, locals, remote, remotes, flags) : -1; \
  }
CHECKED(process_vm_readv)
CHECKED(process_vm_writev)
