#include "keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "mappings.h"
#include "messages.h"
#include "start.h"

// Above the descriptors that programs and shells choose by number.
enum { kLowestDescriptor = 300 };

// It is taken and released only while handlers are held off, since one that came between the
// steps of either would wait for its own thread.
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int depth __attribute__((tls_model("initial-exec")));
// What the holder had before.
static int cancel_state;
static sigset_t signal_mask;

// The keeper takes its end as the end of this process's mappings.
static int connection = -1;
static ino_t connection_inode;

// The program may have closed it, and opened something else under its number.
static bool has_connection(void) {
  struct stat status;
  if (connection >= 0 && (fstat(connection, &status) != 0 || status.st_ino != connection_inode))
    connection = -1;
  return connection >= 0;
}

static void hang_up(void) {
  if (has_connection()) close(connection);
  connection = -1;
}

static void after_fork_in_child(void) {
  hang_up();
  obmm_forget_mappings();
  mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  depth = 0;
  pthread_setcancelstate(cancel_state, NULL);
  pthread_sigmask(SIG_SETMASK, &signal_mask, NULL);
}

static bool is_fault(int number) {
  return number == SIGSEGV || number == SIGBUS || number == SIGILL || number == SIGFPE ||
         number == SIGTRAP || number == SIGSYS;
}

// On hardware these are system calls, so a handler that cleans up never finds one half done. Here
// it would take the answer to the call that it interrupted. Signals with no handler stay as they
// are, so that Ctrl-C ends a program whose keeper is stopped.
static void hold_off_handlers(sigset_t* before) {
  const int earlier = errno;
  sigset_t handled;
  sigemptyset(&handled);
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action;
    if (is_fault(number) || sigaction(number, NULL, &action) != 0) continue;
    if (action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN) sigaddset(&handled, number);
  }
  pthread_sigmask(SIG_BLOCK, &handled, before);
  errno = earlier;
}

static void watch_forks(void) { pthread_atfork(obmm_lock, obmm_unlock, after_fork_in_child); }

void obmm_lock(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (depth == 0) {
    sigset_t mask;
    int state = 0;
    hold_off_handlers(&mask);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&mutex);
    signal_mask = mask;
    cancel_state = state;
  }
  ++depth;
}

void obmm_unlock(void) {
  if (--depth > 0) return;
  const int state = cancel_state;
  const sigset_t mask = signal_mask;
  pthread_mutex_unlock(&mutex);
  const int error = errno;
  pthread_setcancelstate(state, NULL);
  pthread_sigmask(SIG_SETMASK, &mask, NULL);
  errno = error;
}

static const char* variable(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value != NULL && *value != '\0' ? value : otherwise;
}

static bool is_name(const char* name, size_t longest) {
  const size_t length =
      strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-");
  return name[length] == '\0' && length <= longest && *name != '.' && *name != '-';
}

static void set_deadline(int fd, time_t seconds) {
  const struct timeval limit = {.tv_sec = seconds};
  setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

static int receive(int fd, time_t seconds, struct obmm_answer* answer) {
  union {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
  } control;
  struct iovec text = {answer->text, sizeof answer->text - 1};
  struct msghdr message = {
      .msg_iov = &text, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
  struct timespec start;
  clock_gettime(CLOCK_MONOTONIC, &start);
  ssize_t got = 0;
  // Counted from the start, since stopping and resuming the program interrupts the wait.
  for (time_t left = seconds;;) {
    set_deadline(fd, left);
    got = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
    if (got >= 0 || errno != EINTR) break;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    left = seconds - (now.tv_sec - start.tv_sec);
    if (left <= 0) return ETIMEDOUT;
  }
  if (got <= 0) return got < 0 && errno == EAGAIN ? ETIMEDOUT : ECONNRESET;
  answer->text[got] = '\0';
  const struct cmsghdr* rights = CMSG_FIRSTHDR(&message);
  answer->fd = -1;
  if (rights != NULL && rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    memcpy(&answer->fd, CMSG_DATA(rights), sizeof(int));
  }
  return 0;
}

// Returns 0 or an errno, which is ECONNRESET if no keeper runs.
static int greet(int fd, const char* space, const char* host, struct obmm_answer* greeting) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  const int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1,
                              "softub-keeper-%u-%s/obmm-%s", geteuid(), space, host);
  const socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + length;
  set_deadline(fd, obmm_keeper_timeout());
  while (connect(fd, (const struct sockaddr*)&address, size) != 0) {
    if (errno != EINTR) return errno == ECONNREFUSED ? ECONNRESET : ETIMEDOUT;
  }
  struct ucred peer;
  socklen_t peer_size = sizeof peer;
  if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &peer_size) != 0 || peer.uid != geteuid()) {
    return EACCES;
  }
  return receive(fd, obmm_keeper_timeout(), greeting);
}

static void keep_connection(int fd) {
  connection = fcntl(fd, F_DUPFD_CLOEXEC, kLowestDescriptor);
  if (connection < 0) {
    connection = fd;
  } else {
    close(fd);
  }
  struct stat status = {0};
  fstat(connection, &status);
  connection_inode = status.st_ino;
}

static int fail(const char* call, int error) {
  if (error == EACCES) {
    return softub_obmm_complain(
        call, EACCES, "another user holds the name of this host's keeper; set SOFTUB_KEEPER");
  }
  if (error == ETIMEDOUT) {
    return softub_obmm_complain(call, ETIMEDOUT,
                                "this host's keeper does not answer; is it stopped?");
  }
  return softub_obmm_complain(call, EIO, "this host's keeper has exited, and its regions with it");
}

static int open_connection(const struct obmm_request* request, struct obmm_answer* greeting) {
  const char* space = variable("SOFTUB_KEEPER", "default");
  const char* host = variable("SOFTUB_OBMM_HOST", variable("SOFTUB_NODE", "default"));
  if (!is_name(space, 32) || !is_name(host, 40)) {
    return softub_obmm_complain(request->call, EINVAL,
                                "SOFTUB_KEEPER takes up to 32 letters, digits, _, . and -, and "
                                "SOFTUB_OBMM_HOST up to 40");
  }
  // The one that was started may lose the name to another, which may then exit.
  for (int starts = 0;; ++starts) {
    const int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd < 0) return -1;
    const int error = greet(fd, space, host, greeting);
    if (error == 0) {
      keep_connection(fd);
      return obmm_judge(request->call, greeting);
    }
    close(fd);
    if (error != ECONNRESET || starts == 3) return fail(request->call, error);
    if (request->if_absent == EIO) return fail(request->call, error);
    if (request->if_absent != 0) {
      return softub_obmm_refuse(request->call, request->if_absent, "this host has no regions");
    }
    if (obmm_start_keeper(request->call, host) != 0) return -1;
  }
}

static bool send_request(const char* fields) {
  char head[24];
  const int length = snprintf(head, sizeof head, "{\"softub\":%d,", kKeeperVersion);
  struct iovec parts[] = {{head, (size_t)length}, {(char*)fields, strlen(fields)}, {"}", 1}};
  const struct msghdr message = {.msg_iov = parts, .msg_iovlen = 3};
  while (sendmsg(connection, &message, MSG_NOSIGNAL) < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

// SOFTUB_TIMEOUT, or the default of a keeper's device, rounded up. It reads the units that the
// core does, without strtod, which follows the locale.
static time_t timeout_seconds(void) {
  char* rest = NULL;
  long count = strtol(variable("SOFTUB_TIMEOUT", "300"), &rest, 10);
  if (count < 0 || count == LONG_MAX) return 0;
  if (*rest == '.') ++count;
  rest += strspn(rest, ".0123456789 \t");
  long per_second = 1;
  if (*rest == 'm' || *rest == 'M') per_second = 1000;
  if (*rest == 'u' || *rest == 'U') per_second = 1000000;
  if (*rest == 'n' || *rest == 'N') per_second = 1000000000;
  const long seconds = count / per_second + (count % per_second != 0);
  return seconds <= 86400 ? seconds : 0;
}

time_t obmm_keeper_timeout(void) { return 30 + timeout_seconds(); }

// Long enough for the keeper to give up on a lost peer, or to move the bytes at 1 MiB/s.
static time_t seconds_for(const struct obmm_request* request) {
  return obmm_keeper_timeout() + 5 * timeout_seconds() + (time_t)(request->bytes >> 20 & 0xffffff);
}

static int ask(const struct obmm_request* request, struct obmm_answer* answer) {
  // A keeper that has exited since the last call may have a successor.
  if (!has_connection() || !send_request(request->fields)) {
    hang_up();
    if (open_connection(request, answer) != 0) {
      const int error = errno;
      hang_up();
      errno = error;
      return -1;
    }
    send_request(request->fields);
  }
  const int error = receive(connection, seconds_for(request), answer);
  if (error == 0) return obmm_judge(request->call, answer);
  // A late answer would be taken for the next request's.
  hang_up();
  return fail(request->call, error);
}

int softub_obmm_ask(struct obmm_request request, struct obmm_answer* answer) {
  const int earlier = errno;
  obmm_lock();
  const int result = ask(&request, answer);
  obmm_unlock();
  if (result == 0) errno = earlier;
  return result;
}
