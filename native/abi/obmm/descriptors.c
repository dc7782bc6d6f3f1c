#include "descriptors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "keeper.h"

static const char kPrefix[] = "softub-shmdev-";
enum { kNameStart = offsetof(struct sockaddr_un, sun_path) + 1 };

static int announce(int fd, uint64_t id, int flags) {
  const int cacheable = (flags & O_SYNC) == 0;
  uint64_t nonce = 0;
  if (getentropy(&nonce, sizeof nonce) != 0) return -1;
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  char* name = address.sun_path + 1;
  const int length = snprintf(name, sizeof address.sun_path - 1, "%s%" PRIu64 "-%d-%d-%" PRIx64,
                              kPrefix, id, flags & O_ACCMODE, cacheable, nonce);
  if (bind(fd, (const struct sockaddr*)&address, kNameStart + length) != 0) return -1;

  char fields[256];
  (void)snprintf(fields, sizeof fields,
                 "\"op\":\"open\",\"id\":%" PRIu64 ",\"cacheable\":%d,\"descriptor\":\"%s\"", id,
                 cacheable, name);
  struct obmm_answer answer;
  if (softub_obmm_ask((struct obmm_request){"open", fields, 0, ENOENT}, &answer) != 0) return -1;
  if ((flags & (O_CREAT | O_EXCL)) == (O_CREAT | O_EXCL)) {
    return softub_obmm_refuse("open", EEXIST, "the device exists");
  }
  return (flags & O_DIRECTORY) == 0 ? 0 : softub_obmm_refuse("open", ENOTDIR, "it is a device");
}

int obmm_open(uint64_t id, int flags) {
  const int fd = socket(AF_UNIX, SOCK_STREAM | ((flags & O_CLOEXEC) != 0 ? SOCK_CLOEXEC : 0), 0);
  if (fd < 0 || announce(fd, id, flags) == 0) return fd;
  const int error = errno;
  close(fd);
  errno = error;
  return -1;
}

bool obmm_identify(int fd, struct obmm_descriptor* descriptor) {
  struct sockaddr_un address = {0};
  socklen_t size = sizeof address;
  const int earlier = errno;
  const int result = getsockname(fd, (struct sockaddr*)&address, &size);
  errno = earlier;
  char* name = address.sun_path + 1;
  if (result != 0 || address.sun_family != AF_UNIX || address.sun_path[0] != '\0' ||
      size >= kNameStart + sizeof descriptor->name ||
      strncmp(name, kPrefix, sizeof kPrefix - 1) != 0) {
    return false;
  }
  memcpy(descriptor->name, name, sizeof descriptor->name);
  char* rest = name + sizeof kPrefix - 1;
  descriptor->id = strtoull(rest, &rest, 10);
  descriptor->access = (int)strtol(rest + 1, &rest, 10);
  descriptor->cacheable = strtol(rest + 1, &rest, 10) != 0;
  return true;
}
