// What a program is told, and reading the keeper's answers.

#include "messages.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "keeper.h"

void obmm_say(const char* format, ...) {
  char line[1536] = "softub: ";
  size_t length = strlen(line);
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(line + length, sizeof line - length - 1, format, arguments);
  va_end(arguments);
  length = strlen(line);
  line[length++] = '\n';
  const ssize_t written = write(STDERR_FILENO, line, length);
  (void)written;
}

int softub_obmm_complain(const char* call, int error, const char* reason) {
  obmm_say("%s: %s", call, reason);
  errno = error;
  return -1;
}

int softub_obmm_refuse(const char* call, int error, const char* reason) {
  const char* log = getenv("SOFTUB_LOG");
  if (log != NULL && strcmp(log, "stderr") == 0) return softub_obmm_complain(call, error, reason);
  errno = error;
  return -1;
}

// An answer is one flat object without spaces. A name cannot match inside a string, where its
// closing quote would be escaped.
static const char* value_of(const char* text, const char* name) {
  char key[32];
  const int length = snprintf(key, sizeof key, "\"%s\":", name);
  const char* found = strstr(text, key);
  return found == NULL ? NULL : found + length;
}

static const char* string_of(const struct obmm_answer* answer, const char* name) {
  const char* value = value_of(answer->text, name);
  return value != NULL && *value == '"' ? value + 1 : NULL;
}

uint64_t softub_obmm_number(const struct obmm_answer* answer, const char* name) {
  const char* value = value_of(answer->text, name);
  return value == NULL ? 0 : strtoull(value, NULL, 10);
}

size_t softub_obmm_bytes(const struct obmm_answer* answer, const char* name, void* bytes,
                         size_t room) {
  const char* value = string_of(answer, name);
  if (value == NULL) return 0;
  const size_t available = strspn(value, "0123456789abcdef") / 2;
  const size_t count = available < room ? available : room;
  for (size_t i = 0; i < count; ++i) {
    const char pair[] = {value[2 * i], value[2 * i + 1], '\0'};
    ((unsigned char*)bytes)[i] = (unsigned char)strtoul(pair, NULL, 16);
  }
  return count;
}

static bool text_of(const struct obmm_answer* answer, const char* name, char* text, size_t room) {
  const char* value = string_of(answer, name);
  if (value == NULL) return false;
  size_t length = 0;
  while (*value != '\0' && *value != '"' && length + 1 < room) {
    if (value[0] == '\\' && (value[1] == '"' || value[1] == '\\')) ++value;
    text[length++] = *value++;
  }
  text[length] = '\0';
  return true;
}

enum obmm_strictness obmm_strictness(void) {
  const char* value = getenv("SOFTUB_OBMM_STRICT");
  if (value == NULL || *value == '\0' || strcmp(value, "0") == 0) return kLenient;
  if (strcmp(value, "1") == 0) return kReporting;
  return strcmp(value, "abort") == 0 ? kAborting : kMisspelt;
}

int obmm_judge(const char* call, const struct obmm_answer* answer) {
  char text[1400];
  if (softub_obmm_number(answer, "softub") != kKeeperVersion) {
    return softub_obmm_complain(call, EPROTO,
                                "this host's keeper is from another version of softub; use one "
                                "throughout, or set SOFTUB_KEEPER to a new name");
  }
  if (text_of(answer, "message", text, sizeof text)) return softub_obmm_complain(call, EIO, text);
  if (text_of(answer, "report", text, sizeof text)) {
    obmm_say("strict OBMM: %s: %s", call, text);
    if (obmm_strictness() == kAborting) abort();
  }
  const int error = (int)softub_obmm_number(answer, "errno");
  if (text_of(answer, "note", text, sizeof text)) return softub_obmm_complain(call, error, text);
  if (text_of(answer, "reason", text, sizeof text)) return softub_obmm_refuse(call, error, text);
  return 0;
}
