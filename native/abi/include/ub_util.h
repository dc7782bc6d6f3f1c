// Parsing and huge-page helpers, from liburma_common.

#ifndef SOFTUB_UB_UTIL_H_
#define SOFTUB_UB_UTIL_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// urma_perftest counts on getting these through this header.
#include <stdlib.h>
#include <sys/param.h>  // MIN and MAX
#include <unistd.h>

#ifndef ROUND_UP
#define ROUND_UP(value, step) (((value) + (step) - 1) / (step) * (step))
#endif

#ifdef __cplusplus
extern "C" {
#endif

// Each parses the whole of `text`, in the base that its prefix gives, and sets `*value` only on
// success. They return 0, or:
//   -EINVAL   NULL, or a leading minus for an unsigned type
//   -ENOEXEC  no digits, or text after them
//   -ERANGE   too big for the type
//   -EFAULT   too big even for a long
int ub_str_to_u8(const char* text, uint8_t* value);
int ub_str_to_u16(const char* text, uint16_t* value);
int ub_str_to_u32(const char* text, uint32_t* value);
int ub_str_to_u64(const char* text, uint64_t* value);
int ub_str_to_int(const char* text, int* value);

// Takes "true" or "false". Returns 0 or -EINVAL.
int ub_str_to_bool(const char* text, bool* value);

typedef enum urma_huge_page_size {
  UB_HUGE_PAGE_SIZE_2MB = 0,
  UB_HUGE_PAGE_SIZE_1GB = 1,
  UB_HUGE_PAGE_SIZE_ANY = 2,  // The system's default size.
} urma_huge_page_size_t;

// Maps private anonymous huge pages, near `hint` if that is not NULL. Returns NULL on failure.
void* ub_hugemalloc(size_t len, urma_huge_page_size_t page_size, void* hint);

// Returns -EINVAL for NULL, and otherwise what munmap returns.
int ub_hugefree(void* addr, size_t len);

#ifdef __cplusplus
}
#endif

#endif  // SOFTUB_UB_UTIL_H_
