/*
 * One OBMM host exports memory, and another reads it through a pointer.
 *
 *   eval "$(softub env)"
 *   cc examples/obmm_hello.c $(pkg-config --cflags --libs obmm) -o hello
 *   SOFTUB_OBMM_HOST=a ./hello export greeting.desc
 *   SOFTUB_OBMM_HOST=b ./hello import greeting.desc
 *   SOFTUB_OBMM_HOST=a ./hello unexport 1
 */
#include <err.h>
#include <fcntl.h>
#include <libobmm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { kSize = 2 << 20 };

/* Writes the greeting, or reads it, while this host has the right to. */
static void visit(mem_id id, int right) {
  char path[64];
  snprintf(path, sizeof path, "/dev/obmm_shmdev%llu", (unsigned long long)id);
  int fd = open(path, O_RDWR);
  if (fd < 0) err(1, "%s", path);
  char* memory = mmap(NULL, kSize, PROT_NONE, MAP_SHARED, fd, 0);
  if (memory == MAP_FAILED) err(1, "mmap");

  if (obmm_set_ownership(fd, memory, memory + kSize, right) != 0) err(1, "taking ownership");
  if (right == PROT_WRITE) {
    strcpy(memory, "hello from another host");
  } else {
    puts(memory);
  }
  if (obmm_set_ownership(fd, memory, memory + kSize, PROT_NONE) != 0) err(1, "giving it up");

  munmap(memory, kSize);
  close(fd);
}

static void export_to(const char* file) {
  size_t lengths[OBMM_MAX_LOCAL_NUMA_NODES] = {kSize};
  struct obmm_mem_desc desc = {.deid = {1}}; /* on hardware, the controller's EID */
  mem_id id = obmm_export(lengths, OBMM_EXPORT_FLAG_ALLOW_MMAP, &desc);
  if (id == OBMM_INVALID_MEMID) err(1, "obmm_export");
  visit(id, PROT_WRITE);
  FILE* out = fopen(file, "wb");
  if (out == NULL || fwrite(&desc, sizeof desc, 1, out) != 1 || fclose(out) != 0)
    err(1, "%s", file);
  printf("exported as %llu\n", (unsigned long long)id);
}

static void import_from(const char* file) {
  struct obmm_mem_desc desc;
  FILE* in = fopen(file, "rb");
  if (in == NULL || fread(&desc, sizeof desc, 1, in) != 1) errx(1, "cannot read %s", file);
  fclose(in);
  mem_id id = obmm_import(&desc, OBMM_IMPORT_FLAG_ALLOW_MMAP, 0, NULL);
  if (id == OBMM_INVALID_MEMID) err(1, "obmm_import");
  visit(id, PROT_READ);
  if (obmm_unimport(id, 0) != 0) err(1, "obmm_unimport");
}

int main(int argc, char** argv) {
  const char* command = argc == 3 ? argv[1] : "";
  if (strcmp(command, "export") == 0) {
    export_to(argv[2]);
  } else if (strcmp(command, "import") == 0) {
    import_from(argv[2]);
  } else if (strcmp(command, "unexport") == 0) {
    if (obmm_unexport(strtoull(argv[2], NULL, 10), 0) != 0) err(1, "obmm_unexport");
  } else {
    errx(2, "usage: export FILE | import FILE | unexport ID");
  }
  return 0;
}
