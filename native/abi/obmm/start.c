#include "start.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "messages.h"

// The answer comes last, and a traceback ends with what matters.
enum { kTail = 1024 };

static int spawn(pid_t* pid, char* python, const char* host, int connection) {
  char name[64];
  (void)snprintf(name, sizeof name, "obmm-%s", host);
  char* command[] = {
      python, "-P", "-m", "softub._coord._keeper_main", name, "softub._obmm._host:Host", NULL};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int fd = 0; fd < 3; ++fd) posix_spawn_file_actions_adddup2(&actions, connection, fd);
  const int error = posix_spawn(pid, python, &actions, NULL, command, environ);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

// Reads until the keeper closes its end, which it does once it has answered.
static bool read_output(int connection, struct obmm_answer* output) {
  const struct timeval timeout = {.tv_sec = obmm_keeper_timeout()};
  setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
  for (size_t length = 0;;) {
    if (length == sizeof output->text - 1) {
      memmove(output->text, output->text + length - kTail, kTail);
      length = kTail;
    }
    const ssize_t got = read(connection, output->text + length, sizeof output->text - 1 - length);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return got == 0 || errno != EAGAIN;
    length += (size_t)got;
    output->text[length] = '\0';
  }
}

int obmm_start_keeper(const char* call, const char* host) {
  char* python = getenv("SOFTUB_PYTHON");
  if (python == NULL || *python == '\0') {
    return softub_obmm_complain(call, ENODEV,
                                "SOFTUB_PYTHON is not set, so this host's keeper cannot start; "
                                "use `softub run` or `softub env`");
  }
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return -1;
  char arguments[80];
  const int length =
      snprintf(arguments, sizeof arguments, "{\"softub\":1,\"name\":\"%s\"}\n", host);
  send(ends[0], arguments, (size_t)length, MSG_NOSIGNAL);
  shutdown(ends[0], SHUT_WR);

  pid_t pid = 0;
  const int error = spawn(&pid, python, host, ends[1]);
  close(ends[1]);
  struct obmm_answer output = {.fd = -1};
  const bool ended = error != 0 || read_output(ends[0], &output);
  close(ends[0]);
  if (error != 0) {
    obmm_say("%s: cannot run SOFTUB_PYTHON, %s: %s", call, python, strerror(error));
    errno = ENODEV;
    return -1;
  }

  // The keeper is a child of that process, which the program may have reaped already.
  if (!ended && waitpid(pid, NULL, WNOHANG) == 0) kill(pid, SIGKILL);
  while (waitpid(pid, NULL, 0) < 0 && errno == EINTR) {
  }
  if (!ended) return softub_obmm_complain(call, ETIMEDOUT, "this host's keeper did not start");
  if (strstr(output.text, "{\"softub\":1}\n") != NULL) return 0;
  const size_t printed = strlen(output.text);
  obmm_say("%s: this host's keeper died at its start: %s", call,
           printed == 0 ? "see its log" : output.text + (printed > kTail ? printed - kTail : 0));
  errno = ENODEV;
  return -1;
}
