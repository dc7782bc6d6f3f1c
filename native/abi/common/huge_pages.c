#include <errno.h>
#include <sys/mman.h>

#include "ub_util.h"

// mmap takes the page size as its base-2 logarithm, and 0 as the system's default.
static int page_size_flag(urma_huge_page_size_t page_size) {
  switch (page_size) {
    case UB_HUGE_PAGE_SIZE_2MB:
      return 21 << MAP_HUGE_SHIFT;
    case UB_HUGE_PAGE_SIZE_1GB:
      return 30 << MAP_HUGE_SHIFT;
    default:
      return 0;
  }
}

void* ub_hugemalloc(size_t len, urma_huge_page_size_t page_size, void* hint) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | page_size_flag(page_size);
  void* addr = mmap(hint, len, PROT_READ | PROT_WRITE, flags, -1, 0);
  return addr == MAP_FAILED ? NULL : addr;
}

int ub_hugefree(void* addr, size_t len) { return addr == NULL ? -EINVAL : munmap(addr, len); }
