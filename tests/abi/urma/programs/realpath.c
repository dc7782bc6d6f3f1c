// Resolves a path in each of the three ways that programs do, and prints the results.

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#ifndef BUFFER_SIZE
#define BUFFER_SIZE PATH_MAX
#endif

static void print(const char* result) {
  if (result == NULL) {
    printf("errno=%d\n", errno);
  } else {
    puts(result);
  }
}

// The fortified entry point is named outright, since a compiler may prove it needless.
char* __realpath_chk(const char* path, char* resolved, size_t size);

int main(int argc, char** argv) {
  const char* path = argv[1];  // NULL when there is no argument.
  char buffer[PATH_MAX];
  print(realpath(path, buffer));
  print(__realpath_chk(path, buffer, BUFFER_SIZE));

  char* allocated = realpath(path, NULL);
  print(allocated);
  free(allocated);
  return 0;
}
