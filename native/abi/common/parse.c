#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "ub_util.h"

static int parse_unsigned(const char* text, unsigned long max, unsigned long* value) {
  // strtoul would wrap a negative number around.
  if (text == NULL || text[0] == '-') return -EINVAL;

  char* end = NULL;
  errno = 0;
  *value = strtoul(text, &end, 0);
  if (errno == ERANGE) return -EFAULT;
  if (end == text || *end != '\0') return -ENOEXEC;
  return *value > max ? -ERANGE : 0;
}

int ub_str_to_u8(const char* text, uint8_t* value) {
  unsigned long wide = 0;
  const int error = parse_unsigned(text, UINT8_MAX, &wide);
  if (error == 0) *value = (uint8_t)wide;
  return error;
}

int ub_str_to_u16(const char* text, uint16_t* value) {
  unsigned long wide = 0;
  const int error = parse_unsigned(text, UINT16_MAX, &wide);
  if (error == 0) *value = (uint16_t)wide;
  return error;
}

int ub_str_to_u32(const char* text, uint32_t* value) {
  unsigned long wide = 0;
  const int error = parse_unsigned(text, UINT32_MAX, &wide);
  if (error == 0) *value = (uint32_t)wide;
  return error;
}

int ub_str_to_u64(const char* text, uint64_t* value) {
  unsigned long wide = 0;
  const int error = parse_unsigned(text, UINT64_MAX, &wide);
  if (error == 0) *value = wide;
  return error;
}

int ub_str_to_int(const char* text, int* value) {
  if (text == NULL) return -EINVAL;

  char* end = NULL;
  errno = 0;
  const long wide = strtol(text, &end, 0);
  // UMDK keeps -EFAULT for overflow upwards; a number below LONG_MIN is just out of range.
  if (errno == ERANGE && wide > 0) return -EFAULT;
  if (end == text || *end != '\0') return -ENOEXEC;
  if (wide < INT_MIN || wide > INT_MAX) return -ERANGE;
  *value = (int)wide;
  return 0;
}

int ub_str_to_bool(const char* text, bool* value) {
  if (text == NULL) return -EINVAL;

  const bool is_true = strcmp(text, "true") == 0;
  if (!is_true && strcmp(text, "false") != 0) return -EINVAL;
  *value = is_true;
  return 0;
}
