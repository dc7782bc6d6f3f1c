// Hands a number from an export to its import, and forgets ownership unless it has an argument.

#include <fcntl.h>
#include <libobmm.h>
#include <stdio.h>
#include <sys/mman.h>

enum { kSize = 2 << 20 };

static int* map(mem_id id, int prot, int* fd) {
  char path[64];
  snprintf(path, sizeof path, "/dev/obmm_shmdev%lu", id);
  *fd = open(path, O_RDWR);
  return mmap(NULL, kSize, prot, MAP_SHARED, *fd, 0);
}

int main(int argc, char** argv) {
  (void)argv;
  const int careful = argc > 1;
  const size_t lengths[OBMM_MAX_LOCAL_NUMA_NODES] = {kSize};
  struct obmm_mem_desc desc = {.deid = {1}};
  int writer = 0;
  int reader = 0;
  int* out = map(obmm_export(lengths, OBMM_EXPORT_FLAG_ALLOW_MMAP, &desc), PROT_WRITE, &writer);
  const mem_id import = obmm_import(&desc, OBMM_IMPORT_FLAG_ALLOW_MMAP, 0, NULL);
  int* in = map(import, careful ? PROT_NONE : PROT_READ, &reader);

  *out = 42;
  if (careful) {
    obmm_set_ownership(writer, out, (char*)out + kSize, PROT_READ);
    obmm_set_ownership(reader, in, (char*)in + kSize, PROT_READ);
  }
  printf("%d\n", *in);
  return 0;
}
