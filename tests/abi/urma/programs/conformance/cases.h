// Each case runs in a process of its own, as `conformance NAME [MODE]`.
#pragma once

#include "../side.h"

// test_conformance.py finds the cases by these two macros. It runs the second kind in each mode.
#define CASE(name)                                                                     \
  static void name(void);                                                              \
  __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
  static void name(void)
#define CASE_IN_EACH_MODE(name) CASE(name)

// The call must give this result, and log a line with these words.
#define REFUSED(call, result, words) (forget_log(), EQUAL(call, result), CHECK(logged(words)))
#define NOT_MADE(call, error, words) \
  (errno = 0, forget_log(), CHECK(!(call)), EQUAL(errno, error), CHECK(logged(words)))

extern urma_transport_mode_t mode;
extern Side a, b;

void add_case(const char* name, void (*body)(void));
void forget_log(void);
bool logged(const char* words);

// Opens `a` and `b` on two devices of this process, and has them meet.
void open_pair(void);
// Gives the side a Jetty of another configuration.
void replace_jetty(Side* side, urma_jetty_cfg_t cfg);
// Writes from `a` to `b` and compares.
void check_write_works(void);
// Takes and acknowledges the next event, which must have this type.
urma_async_event_t expect_event(const Side* side, urma_async_event_type_t type);

// Opens `b` in another process and `a` in this one. The other makes no library call unless asked.
pid_t open_two_processes(void);
// Runs `body` there. `data` is copied to it and back.
void on_peer(void (*body)(void*), void* data, size_t size);
void close_two_processes(void);
