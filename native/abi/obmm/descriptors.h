// An open /dev/obmm_shmdev<id> is an unconnected socket, whose abstract name says what it is. The
// name lasts until the last copy is closed, so dup, fork, exec and close need no interception.
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct obmm_descriptor {
  uint64_t id;
  int access;  // O_RDONLY, O_WRONLY or O_RDWR
  bool cacheable;
  char name[80];
};

int obmm_open(uint64_t id, int flags);
// Whether `fd` is such a descriptor. It leaves errno alone.
bool obmm_identify(int fd, struct obmm_descriptor* descriptor);
