/* For LD_PRELOAD: caps socket buffers as the usual net.core.rmem_max and wmem_max do for a user
 * with no privilege. Those two belong to the whole machine, so a namespace cannot lower them. */
#include <dlfcn.h>
#include <errno.h>
#include <sys/socket.h>

int setsockopt(int fd, int level, int name, const void* value, socklen_t size) {
  static const int most = 212992;
  int (*next)(int, int, int, const void*, socklen_t) = dlsym(RTLD_NEXT, "setsockopt");
  if (level == SOL_SOCKET && (name == SO_RCVBUFFORCE || name == SO_SNDBUFFORCE)) {
    errno = EPERM;
    return -1;
  }
  const int buffer = level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF);
  if (buffer && size >= sizeof most && *(const unsigned*)value > most) {
    return next(fd, level, name, &most, sizeof most);
  }
  return next(fd, level, name, value, size);
}
