#include "libnl.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <string.h>

struct search {
  const char* prefix;
  char path[PATH_MAX];
};

static int match_library(struct dl_phdr_info* info, size_t size, void* data) {
  (void)size;
  struct search* search = data;
  const char* path = info->dlpi_name;
  if (strncmp(basename(path), search->prefix, strlen(search->prefix)) != 0) return 0;
  if (strlen(path) >= sizeof search->path) return 0;
  memcpy(search->path, path, strlen(path) + 1);
  return 1;
}

// Nothing is cached, because libnl may be unloaded and come back at another address.
void* find_libnl_function(const char* library, const char* name) {
  void* function = dlsym(RTLD_NEXT, name);
  if (function != NULL) return function;

  // The calls of a plugin or a Python extension reach the shim, but RTLD_NEXT cannot see the libnl
  // that came with it. A wheel's copy also has a hash in its name, hence the match by prefix.
  struct search search = {.prefix = library};
  if (dl_iterate_phdr(match_library, &search) == 0) return NULL;
  void* handle = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == NULL) return NULL;
  function = dlsym(handle, name);
  dlclose(handle);
  return function;
}
