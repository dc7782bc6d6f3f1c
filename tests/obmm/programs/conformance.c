// The errors and rules of the calls and the devices, on one host that imports its own exports.

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <libobmm.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) check(condition, #condition, __LINE__)
#define FAILS(error, call) CHECK((errno = 0, (long)(call) == -1 && errno == (error)))
#define NO_REGION(error, call) CHECK((errno = 0, (call) == OBMM_INVALID_MEMID && errno == (error)))
#define LENGTHS(...) ((const size_t[OBMM_MAX_LOCAL_NUMA_NODES]){__VA_ARGS__})

enum { kMappable = 1, kBoth = PROT_READ | PROT_WRITE };
static const size_t kUnit = 2 << 20;
static const off_t kHuge = (off_t)OBMM_MMAP_FLAG_HUGETLB_PMD;
static size_t page;

static void check(bool holds, const char* text, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s (errno: %s)\n", line, text, strerror(errno));
  exit(1);
}

static const char* path_of(mem_id id) {
  static _Thread_local char path[64];
  snprintf(path, sizeof path, "/dev/obmm_shmdev%lu", id);
  return path;
}

static char* map(int fd, size_t length, int prot, off_t offset) {
  return mmap(NULL, length, prot, MAP_SHARED, fd, offset);
}

static mem_id export(size_t size, struct obmm_mem_desc* desc) {
  *desc = (struct obmm_mem_desc){.deid = {1}, .scna = 7, .dcna = 7};
  const mem_id id = obmm_export(LENGTHS(size), kMappable | OBMM_EXPORT_FLAG_FAST, desc);
  CHECK(id != OBMM_INVALID_MEMID && desc->length == size && desc->scna == 0 && desc->dcna == 0);
  return id;
}

static sigjmp_buf escape;
static void on_fault(int number) { siglongjmp(escape, number); }

// The right that the page's protection gives.
static int right_at(volatile char* address) {
  volatile int right = PROT_NONE;
  if (sigsetjmp(escape, 1) == 0) {
    const char value = *address;
    right = PROT_READ;
    *address = value;
    right = PROT_WRITE;
  }
  return right;
}

static void without_regions(void) {
  FAILS(ENOENT, obmm_unexport(1, 0));
  FAILS(ENOENT, obmm_query_pa_by_memid(1, 0, NULL));
  FAILS(ENOENT, open(path_of(1), O_RDWR));
  FAILS(ENOENT, access(path_of(1), F_OK));
}

static void exports(void) {
  struct obmm_mem_desc desc = {.deid = {1}};
  NO_REGION(EINVAL, obmm_export(NULL, 0, &desc));
  NO_REGION(EINVAL, obmm_export(LENGTHS(kUnit), 0, NULL));
  NO_REGION(EINVAL, obmm_export(LENGTHS(0), 0, &desc));
  NO_REGION(EINVAL, obmm_export(LENGTHS(kUnit + page), 0, &desc));
  NO_REGION(EINVAL, obmm_export(LENGTHS(kUnit), 4, &desc));
  NO_REGION(EINVAL, obmm_export(LENGTHS(kUnit), 0, &(struct obmm_mem_desc){0}));
  NO_REGION(EINVAL,
            obmm_export(LENGTHS(kUnit), 0, &(struct obmm_mem_desc){.deid = {1}, .priv_len = 513}));
  NO_REGION(EOVERFLOW, obmm_export(LENGTHS(1UL << 63, 1UL << 63), 0, &desc));
  NO_REGION(ENOMEM, obmm_export(LENGTHS(1UL << 62), 0, &desc));
  if (access("/sys/devices/system/node/node15", F_OK) != 0) {
    NO_REGION(ENODEV, obmm_export(LENGTHS([15] = kUnit), 0, &desc));
  }

  const mem_id id = obmm_export(LENGTHS(kUnit), 0, &desc);
  CHECK(id == 1);
  const int fd = open(path_of(id), O_RDWR);
  FAILS(EPERM, map(fd, page, PROT_READ, 0));
  close(fd);
  FAILS(EINVAL, obmm_unexport(0, 0));
  FAILS(EINVAL, obmm_unexport(id, 1));
  FAILS(EINVAL, obmm_unimport(id, 0));
  FAILS(ENOENT, obmm_unexport(id + 1, 0));
  CHECK(obmm_unexport(id, 0) == 0);
  without_regions();
}

static mem_id import(const struct obmm_mem_desc* from, uint64_t addr, uint64_t length) {
  struct obmm_mem_desc desc = {.addr = addr, .length = length};
  memcpy(desc.deid, from->deid, sizeof desc.deid);
  return obmm_import(&desc, kMappable, 0, NULL);
}

static void imports_and_queries(void) {
  struct obmm_mem_desc desc;
  const mem_id home = export(3 * kUnit, &desc);
  NO_REGION(EINVAL, obmm_import(NULL, kMappable, 0, NULL));
  for (const char* flags = "\0\2\3\5\7\10\11"; *flags != '\11'; ++flags) {
    NO_REGION(EINVAL, obmm_import(&desc, *flags, 0, NULL));
  }
  NO_REGION(EINVAL, obmm_import(&desc, OBMM_IMPORT_FLAG_NUMA_REMOTE, 10, NULL));
  NO_REGION(EINVAL, import(&desc, 0, kUnit));
  NO_REGION(EINVAL, import(&desc, desc.addr, 0));
  NO_REGION(EINVAL, import(&desc, desc.addr + page, kUnit));
  NO_REGION(EINVAL, import(&desc, desc.addr, page));
  NO_REGION(EINVAL, import(&desc, desc.addr + kUnit, 3 * kUnit));
  NO_REGION(ENODEV, import(&desc, desc.addr + 3 * kUnit, kUnit));
  NO_REGION(ENODEV, import(&(struct obmm_mem_desc){0}, kUnit, kUnit));
  NO_REGION(ENODEV, import(&(struct obmm_mem_desc){.deid = {1}}, kUnit, kUnit));

  const mem_id tail = import(&desc, desc.addr + 2 * kUnit, kUnit);
  CHECK(tail == home + 1);
  NO_REGION(EBUSY, import(&desc, desc.addr, 3 * kUnit));
  FAILS(EINVAL, obmm_unexport(tail, 0));

  mem_id id = 0;
  unsigned long at = 0;
  CHECK(obmm_query_memid_by_pa(desc.addr + 5, &id, &at) == 0 && id == home && at == 5);
  CHECK(obmm_query_memid_by_pa(desc.addr + 2 * kUnit + 9, &id, &at) == 0 && id == tail && at == 9);
  CHECK(obmm_query_pa_by_memid(tail, 9, &at) == 0 && at == desc.addr + 2 * kUnit + 9);
  CHECK(obmm_query_memid_by_pa(desc.addr, NULL, NULL) == 0);
  CHECK(obmm_query_pa_by_memid(home, 0, NULL) == 0);
  FAILS(ENOENT, obmm_query_memid_by_pa(desc.addr - 1, &id, &at));
  FAILS(ENOENT, obmm_query_memid_by_pa(desc.addr + 3 * kUnit, &id, &at));
  FAILS(EINVAL, obmm_query_pa_by_memid(tail, kUnit, &at));
  CHECK(obmm_unimport(tail, 0) == 0);

  int numa = 3;
  CHECK(obmm_unimport(obmm_import(&desc, kMappable, 0, &numa), 0) == 0 && numa == -1);
  CHECK(obmm_unexport(home, 0) == 0);
}

static void refusals(void) {
  struct obmm_mem_desc desc = {.addr = 64 * kUnit, .length = 64 * kUnit, .deid = {1}};
  struct obmm_preimport_info info = {.pa = desc.addr, .length = desc.length};
  NO_REGION(EOPNOTSUPP, obmm_import(&desc, OBMM_IMPORT_FLAG_NUMA_REMOTE, 0, NULL));
  NO_REGION(EOPNOTSUPP, obmm_export_useraddr(0, (void*)kUnit, kUnit, 0, &desc));
  NO_REGION(EINVAL, obmm_export_useraddr(0, (void*)page, kUnit, 0, &desc));
  FAILS(EOPNOTSUPP, obmm_preimport(&info, 0));
  FAILS(EINVAL, obmm_preimport(NULL, 0));
  FAILS(EOPNOTSUPP, obmm_unpreimport(&info, 0));
  FAILS(EOPNOTSUPP, obmm_switch_begin_import(1, 0, NULL, NULL, 0));
  FAILS(EOPNOTSUPP, obmm_switch_begin_export(1, 0, NULL, &desc, NULL, 0));
  FAILS(EOPNOTSUPP, obmm_switch_end(1, 1));
}

static void is_device(int fd) {
  struct stat status;
  CHECK(fstat(fd, &status) == 0 && S_ISCHR(status.st_mode) && close(fd) == 0);
}

static void spellings(mem_id id) {
  const char* path = path_of(id);
  const char* const by_path[] = {"open", "open64", "__open_2", "__open64_2", "creat", "creat64"};
  for (int i = 0; i < 6; ++i) {
    is_device(((int (*)(const char*, int, ...))dlsym(RTLD_DEFAULT, by_path[i]))(path, O_RDWR));
  }
  const int folder = open("/dev", O_RDONLY);
  const char* const at[] = {"openat", "openat64", "__openat_2", "__openat64_2"};
  for (int i = 0; i < 4; ++i) {
    int (*const call)(int, const char*, int, ...) = dlsym(RTLD_DEFAULT, at[i]);
    is_device(call(AT_FDCWD, path, O_RDWR));
    is_device(call(folder, path + strlen("/dev/"), O_RDWR));
    FAILS(ENOENT, call(AT_FDCWD, path + strlen("/dev/"), O_RDWR));
  }
  close(folder);
  FILE* streams[] = {fopen(path, "r+"), fopen64(path, "re")};
  CHECK(fcntl(fileno(streams[0]), F_GETFD) == 0 && fcntl(fileno(streams[1]), F_GETFD) == 1);
  for (int i = 0; i < 2; ++i) {
    is_device(dup(fileno(streams[i])));
    fclose(streams[i]);
  }
  FAILS(EEXIST, open(path, O_RDWR | O_CREAT | O_EXCL, 0600));

  struct stat status;
  struct statx extended;
  CHECK(stat(path, &status) == 0 && S_ISCHR(status.st_mode));
  CHECK(lstat(path, &status) == 0 && S_ISCHR(status.st_mode));
  CHECK(fstatat(AT_FDCWD, path, &status, 0) == 0 && S_ISCHR(status.st_mode));
  CHECK(statx(AT_FDCWD, path, 0, STATX_TYPE, &extended) == 0 && S_ISCHR(extended.stx_mode));
  CHECK(access(path, R_OK | W_OK) == 0 && faccessat(AT_FDCWD, path, W_OK, 0) == 0);
  char* resolved = realpath(path, NULL);
  CHECK(resolved != NULL && strcmp(resolved, path) == 0);
  free(resolved);
  FAILS(ENOENT, stat(path_of(99), &status));
}

static void mapping_rules(mem_id id) {
  const int fd = open(path_of(id), O_RDWR);
  const int reader = open(path_of(id), O_RDONLY);
  const int writer = open(path_of(id), O_WRONLY);
  FAILS(EINVAL, mmap(NULL, page, PROT_READ, MAP_PRIVATE, fd, 0));
  FAILS(EINVAL, map(fd, 0, PROT_READ, 0));
  FAILS(EINVAL, map(fd, page, PROT_READ, 1));
  FAILS(EINVAL, map(fd, 2 * kUnit, PROT_READ, page));
  for (int bit = 60; bit < 62; ++bit) FAILS(EINVAL, map(fd, kUnit, PROT_READ, 1L << bit));
  FAILS(EOPNOTSUPP, map(fd, kUnit, PROT_READ, OBMM_MMAP_FLAG_HUGETLB_PUD));
  FAILS(EACCES, map(reader, page, kBoth, 0));
  FAILS(EACCES, map(writer, page, PROT_WRITE, 0));

  char* memory = mmap64(NULL, 4 * page - 1, PROT_READ, MAP_SHARED, reader, 0);
  CHECK(memory != MAP_FAILED && right_at(memory + 3 * page) == PROT_READ);
  FAILS(EPERM, map(fd, kUnit, PROT_READ, kHuge));
  FAILS(EOPNOTSUPP, mprotect(memory, page, kBoth));
  FAILS(EOPNOTSUPP, mremap(memory, page, 2 * page, MREMAP_MAYMOVE));
  FAILS(EINVAL, madvise(memory, page, MADV_DONTNEED));
  CHECK(madvise(memory, page, MADV_WILLNEED) == 0);

  FAILS(EPERM, obmm_set_ownership(reader, memory, memory + page, PROT_WRITE));
  FAILS(EINVAL, obmm_set_ownership(fd, memory, memory + page, PROT_EXEC));
  FAILS(EINVAL, obmm_set_ownership(fd, memory, memory, PROT_READ));
  FAILS(EINVAL, obmm_set_ownership(fd, memory + 1, memory + page, PROT_READ));
  FAILS(EFAULT, obmm_set_ownership(fd, memory, memory + 5 * page, PROT_NONE));
  FAILS(ENOTTY, obmm_set_ownership(STDERR_FILENO, memory, memory + page, PROT_READ));
  FAILS(EBADF, obmm_set_ownership(-1, memory, memory + page, PROT_READ));
  CHECK(right_at(memory) == PROT_READ);
  CHECK(obmm_set_ownership(fd, memory, memory + page, PROT_WRITE) == 0);
  CHECK(obmm_set_ownership(fd, memory + page, memory + 2 * page, PROT_NONE) == 0);
  CHECK(right_at(memory) == PROT_WRITE && right_at(memory + page) == PROT_NONE);

  // A hole, which other memory fills and then another part of the device.
  char* hole = memory + 2 * page;
  CHECK(munmap(hole, page) == 0);
  CHECK(mmap(hole, page, kBoth, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == hole);
  CHECK(mprotect(hole, page, PROT_READ) == 0);
  FAILS(EFAULT, obmm_set_ownership(fd, memory, memory + 4 * page, PROT_WRITE));
  CHECK(mmap(hole, page, PROT_NONE, MAP_SHARED | MAP_FIXED, fd, 0) == hole);
  CHECK(obmm_set_ownership(fd, memory, memory + 4 * page, PROT_WRITE) == 0);
  *(volatile char*)memory = 5;
  CHECK(*(volatile char*)hole == 5);
  CHECK(munmap(memory, 4 * page) == 0 && close(fd) + close(reader) + close(writer) == 0);
}

static void uncached(mem_id id) {
  const int cached = open(path_of(id), O_RDWR);
  const int fd = open(path_of(id), O_RDWR | O_SYNC);
  char* memory = map(fd, page, kBoth, 0);
  CHECK(memory != MAP_FAILED && *memory == 5);
  FAILS(EINVAL, obmm_set_ownership(fd, memory, memory + page, PROT_READ));
  FAILS(EPERM, map(cached, page, kBoth, 0));
  CHECK(munmap(memory, page) == 0);
  CHECK((memory = map(cached, page, kBoth, 0)) != MAP_FAILED);
  FAILS(EPERM, map(fd, page, kBoth, 0));
  CHECK(munmap(memory, page) == 0 && close(fd) + close(cached) == 0);
}

static int is_mapped(char* memory) { return msync(memory, page, MS_ASYNC) == 0; }

static void uncached_placement(mem_id id) {
  const int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
  const int fd = open(path_of(id), O_RDWR | O_SYNC);
  char* room = mmap(NULL, 6 * page, kBoth, anonymous, -1, 0);
  char* memory = room + page;
  FAILS(EEXIST, mmap(memory, 4 * page, kBoth, MAP_SHARED | MAP_FIXED_NOREPLACE, fd, 8 * page));
  CHECK(mmap(memory, 4 * page, kBoth, MAP_SHARED | MAP_FIXED, fd, 8 * page) == memory);
  volatile char* twin = map(fd, 4 * page, PROT_READ, 8 * page);
  for (int i = 0; i < 4; ++i) {
    CHECK(twin[i * page] == 0);
    *(volatile char*)(memory + i * page) = (char)(i + 1);
    CHECK(twin[i * page] == i + 1);
  }
  FAILS(EOPNOTSUPP, mprotect(memory, page, PROT_READ));
  FAILS(EOPNOTSUPP, mremap(memory, page, 2 * page, MREMAP_MAYMOVE));
  FAILS(EINVAL, madvise(memory, page, MADV_DONTNEED));
  FAILS(EINVAL, mmap(memory, page, kBoth, anonymous | MAP_FIXED, -1, 0));
  FAILS(EINVAL, mmap(memory, page, kBoth, MAP_SHARED | MAP_FIXED, fd, 0));
  FAILS(EINVAL, munmap(memory + 1, 4 * page));

  const pid_t child = fork();
  if (child == 0) {
    CHECK(!is_mapped(memory));
    CHECK(mmap(memory, page, kBoth, MAP_SHARED | MAP_FIXED, fd, 9 * page) == memory);
    CHECK(*memory == 2);
    *(volatile char*)memory = 7;
    _exit(0);
  }
  int status = 1;
  CHECK(waitpid(child, &status, 0) == child && status == 0 && memory[page] == 7);

  // Its ends go first, with their neighbours.
  CHECK(munmap(room, 2 * page) == 0 && munmap(memory + 3 * page, 2 * page) == 0);
  CHECK(!is_mapped(room) && !is_mapped(room + 5 * page));
  *(volatile char*)(memory + 2 * page) = 8;
  CHECK(twin[0] == 1 && twin[page] == 7 && twin[2 * page] == 8 && twin[3 * page] == 4);
  *(volatile char*)(memory + page) = 9;
  CHECK(mmap(memory + page, 2 * page, kBoth, anonymous | MAP_FIXED, -1, 0) == memory + page);
  CHECK(memory[page] == 0 && twin[page] == 9);
  CHECK(!is_mapped(memory) && !is_mapped(memory + 3 * page));
  CHECK(munmap(memory + page, 2 * page) == 0 && munmap((char*)twin, 4 * page) == 0);

  CHECK((memory = map(fd, page, PROT_NONE, 0)) != MAP_FAILED);
  CHECK(munmap(memory, page) == 0 && close(fd) == 0);
}

static void* count(void* argument) {
  const mem_id id = *(mem_id*)argument;
  const int fd = open(path_of(id), O_RDWR);
  char* memory = map(fd, page, PROT_NONE, page);
  for (int i = 0; i < 25; ++i) {
    CHECK(obmm_set_ownership(fd, memory, memory + page, PROT_WRITE) == 0);
    __atomic_fetch_add((int*)memory, 1, __ATOMIC_RELAXED);
    CHECK(obmm_set_ownership(fd, memory, memory + page, PROT_NONE) == 0);
  }
  CHECK(munmap(memory, page) == 0 && close(fd) == 0);
  return NULL;
}

static void holders_of_one_host_write_together(mem_id id, mem_id home) {
  pthread_t threads[4];
  for (int i = 0; i < 4; ++i) pthread_create(&threads[i], NULL, count, &id);
  for (int i = 0; i < 4; ++i) pthread_join(threads[i], NULL);
  const int fd = open(path_of(home), O_RDONLY);
  char* memory = map(fd, page, PROT_READ, page);
  CHECK(*(int*)memory == 100 && munmap(memory, page) == 0 && close(fd) == 0);
}

static void removal(mem_id id) {
  const int fd = open(path_of(id), O_RDWR);
  const int copy = dup(fd);
  char* memory = map(copy, 2 * page, kBoth, 0);
  int line[2];
  CHECK(pipe(line) == 0 && close(fd) == 0);
  const pid_t child = fork();
  if (child == 0) {
    // It inherits the descriptor, and not the mapping.
    CHECK(msync(memory, page, MS_ASYNC) != 0 && map(copy, page, kBoth, 0) != MAP_FAILED);
    close(line[1]);
    _exit((int)read(line[0], line, 1));
  }
  CHECK(close(copy) == 0 && munmap(memory, page) == 0);
  FAILS(EBUSY, obmm_unimport(id, 0));
  int status = 1;
  CHECK(close(line[1]) == 0 && waitpid(child, &status, 0) == child && status == 0);
  FAILS(EBUSY, obmm_unimport(id, 0));
  const int last = open(path_of(id), O_RDONLY);
  CHECK(mmap(memory + page, page, 0, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
  FAILS(EBUSY, obmm_unimport(id, 0));
  CHECK(close(last) == 0 && obmm_unimport(id, 0) == 0);
}

static void devices(void) {
  struct obmm_mem_desc desc;
  const mem_id home = export(2 * kUnit, &desc);
  const mem_id id = import(&desc, desc.addr, desc.length);
  spellings(id);
  mapping_rules(id);
  uncached(home);
  uncached(id);
  uncached_placement(id);
  holders_of_one_host_write_together(id, home);
  removal(id);
  CHECK(obmm_unexport(home, 0) == 0);
}

static void huge_pages(void) {
  struct obmm_mem_desc desc;
  const mem_id id = export(3 * kUnit, &desc);
  const mem_id other = export(kUnit, &desc);
  const int fd = open(path_of(id), O_RDWR);
  const int others = open(path_of(other), O_RDWR);
  FAILS(EINVAL, map(fd, page, kBoth, kHuge));
  FAILS(EINVAL, map(fd, kUnit, kBoth, kHuge | page));
  char* memory = map(fd, 2 * kUnit, kBoth, kHuge | kUnit);
  CHECK(memory != MAP_FAILED && (uintptr_t)memory % kUnit == 0);
  FAILS(EPERM, map(fd, page, kBoth, 0));
  FAILS(EINVAL, obmm_set_ownership(fd, memory, memory + page, PROT_READ));
  FAILS(EFAULT, obmm_set_ownership(others, memory, memory + kUnit, PROT_READ));
  FAILS(EINVAL, munmap(memory, page));
  CHECK(obmm_set_ownership(fd, memory, memory + kUnit, PROT_READ) == 0);
  CHECK(right_at(memory + kUnit - 1) == PROT_READ && right_at(memory + kUnit) == PROT_WRITE);
  CHECK(munmap(memory, kUnit) == 0 && munmap(memory + kUnit, kUnit) == 0);
  CHECK(close(fd) + close(others) + obmm_unexport(id, 0) + obmm_unexport(other, 0) == 0);
}

static bool reads(const char* name, const char* format, unsigned long value) {
  char path[128];
  char expected[64];
  char found[64] = "";
  snprintf(path, sizeof path, "/sys/devices/obmm/obmm_shmdev%s", name);
  snprintf(expected, sizeof expected, format, value);
  FILE* file = fopen(path, "r");
  return file != NULL && fread(found, 1, sizeof found - 1, file) > 0 && fclose(file) == 0 &&
         strcmp(found, expected) == 0;
}

static void sysfs(void) {
  struct obmm_mem_desc* desc = calloc(1, sizeof *desc + 3);
  *desc = (struct obmm_mem_desc){.deid = {1}, .seid = {2, [8] = 3}, .priv_len = 3};
  memcpy(desc->priv, "\"\\\xff", 3);
  CHECK(obmm_export(LENGTHS(kUnit), 0, desc) == 1);
  desc->scna = 0x21;
  CHECK(obmm_import(desc, kMappable, 0, NULL) == 2);
  CHECK(reads("1/type", "export\n", 0) && reads("2/type", "import\n", 0));
  CHECK(reads("1/allow_mmap", "0\n", 0) && reads("2/allow_mmap", "1\n", 0));
  CHECK(reads("1/size", "0x200000\n", 0) && reads("1/switch_state", "0\n", 0));
  CHECK(reads("1/priv_len", "3\n", 0) && reads("2/priv", "\"\\\xff", 0));
  CHECK(reads("1/export_info/uba", "%#lx\n", desc->addr));
  CHECK(reads("1/export_info/tokenid", "%#lx\n", desc->tokenid));
  CHECK(reads("1/export_info/node_mem_size", "0x200000\n", 0));
  CHECK(reads("2/import_info/pa", "%#lx\n", desc->addr));
  CHECK(reads("2/import_info/seid", "0x3:0x2\n", 0) && reads("2/import_info/scna", "0x21\n", 0));
  free(desc);

  glob_t found;
  CHECK(glob("/sys/devices/obmm/*/*_info", 0, NULL, &found) == 0 && found.gl_pathc == 2);
  CHECK(strcmp(found.gl_pathv[1], "/sys/devices/obmm/obmm_shmdev2/import_info") == 0);
  globfree(&found);
  CHECK(obmm_unimport(2, 0) == 0);
  struct dirent** entries = NULL;
  CHECK(scandir("/sys/devices/obmm", &entries, NULL, alphasort) == 3);
  CHECK(strcmp(entries[2]->d_name, "obmm_shmdev1") == 0);
  for (int i = 0; i < 3; ++i) free(entries[i]);
  free(entries);
  CHECK(obmm_unexport(1, 0) == 0);
}

static mem_id asked_about;
static volatile unsigned long handlers_answer;
static void ask_in_handler(int number) {
  unsigned long address = (unsigned long)number;
  obmm_query_pa_by_memid(asked_about, page, &address);
  handlers_answer = address;
}

// As a handler does that cleans up after Ctrl-C.
static void calls_from_a_signal_handler(void) {
  struct obmm_mem_desc desc;
  asked_about = export(kUnit, &desc);
  signal(SIGALRM, ask_in_handler);
  for (useconds_t delay = 10; delay < 200; delay += 10) {
    handlers_answer = 0;
    ualarm(delay, 0);
    while (handlers_answer == 0) {
      unsigned long address = 0;
      CHECK(obmm_query_pa_by_memid(asked_about, 0, &address) == 0 && address == desc.addr);
    }
    CHECK(handlers_answer == desc.addr + page);
  }
  CHECK(obmm_unexport(asked_about, 0) == 0);
}

int main(void) {
  page = (size_t)getpagesize();
  signal(SIGSEGV, on_fault);
  without_regions();
  exports();
  imports_and_queries();
  refusals();
  devices();
  huge_pages();
  sysfs();
  calls_from_a_signal_handler();
  puts("passed");
  return 0;
}
