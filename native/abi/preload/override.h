#pragma once

#include <dlfcn.h>
#include <stddef.h>

#include "export.h"

// NOLINTBEGIN(bugprone-macro-parentheses)

// Begins the definition of a function that takes the place of libc's. It has another name in C,
// so that libc's headers can neither redefine it nor promise that its arguments are not NULL.
// libc's is looked up at load time, since dlsym is not for signal handlers and clears dlerror.
#define OVERRIDE(type, name, ...)                                     \
  SOFTUB_EXPORT type shim_##name(__VA_ARGS__) __asm__(#name);         \
  static __typeof__(shim_##name)* _Atomic found_##name;               \
  __attribute__((constructor)) static void find_##name(void) {        \
    found_##name = (__typeof__(shim_##name)*)dlsym(RTLD_NEXT, #name); \
    if (found_##name == NULL) dlerror();                              \
  }                                                                   \
  type shim_##name(__VA_ARGS__)

// The function that was overridden. Another library's constructor may come before the shim's.
#define NEXT(name) (found_##name == NULL ? find_##name() : (void)0, found_##name)

// NOLINTEND(bugprone-macro-parentheses)
