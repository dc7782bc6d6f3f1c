#include <sys/wait.h>

#include "cases.h"

urma_transport_mode_t mode = URMA_TM_RM;
Side a, b;

static struct {
  const char* name;
  void (*body)(void);
} cases[256];
static size_t case_count;
static _Thread_local char last_log[1024];
static int peer_socket = -1;
static pid_t peer_pid;

void add_case(const char* name, void (*body)(void)) {
  CHECK(case_count < COUNT(cases));
  cases[case_count].name = name;
  cases[case_count++].body = body;
}

static void keep_log(int level, char* message) {
  fprintf(stderr, "%d %s", level, message);
  snprintf(last_log, sizeof last_log, "%s", message);
}

void forget_log(void) { last_log[0] = '\0'; }
bool logged(const char* words) { return strstr(last_log, words) != NULL; }

void open_pair(void) {
  a = open_side("udma0", mode);
  b = open_side("udma1", mode);
  meet(&a, card_of(&b));
  meet(&b, card_of(&a));
}

void replace_jetty(Side* side, urma_jetty_cfg_t cfg) {
  cfg.id = side->jetty->jetty_id.id;
  OK(urma_delete_jetty(side->jetty));
  side->jetty = new_jetty(side, cfg);
}

void check_write_works(void) {
  static uint64_t seed;
  fill(a.memory, 100, ++seed);
  OK(run(&a, request(&a, URMA_OPC_WRITE, 0, 0, 100, 999)));
  CHECK(memcmp(a.memory, b.memory, 100) == 0);
}

urma_async_event_t expect_event(const Side* side, urma_async_event_type_t type) {
  urma_async_event_t event;
  CHECK(readable(side->ctx->async_fd, MAX_WAIT_MS));
  OK(urma_get_async_event(side->ctx, &event));
  EQUAL(event.event_type, type);
  CHECK(event.urma_ctx == side->ctx);
  urma_ack_async_event(&event);
  return event;
}

// The peer is a fork, so a function has the same address there.
typedef struct {
  void (*body)(void*);
  size_t size;
} Call;

static void put(const void* data, size_t size) { EQUAL(send(peer_socket, data, size, 0), size); }
static bool get(void* data, size_t size) {
  return recv(peer_socket, data, size, MSG_WAITALL) == (ssize_t)size;
}

static void serve(void) {
  static _Alignas(max_align_t) uint8_t data[MEMORY_SIZE];
  b = open_side("udma0", mode);
  for (Call call; get(&call, sizeof call);) {
    CHECK(get(data, call.size));
    call.body(data);
    put(data, call.size);
  }
  close_side(&b);
  exit(0);
}

void on_peer(void (*body)(void*), void* data, size_t size) {
  put(&(Call){body, size}, sizeof(Call));
  put(data, size);
  CHECK(get(data, size));
}

static void swap_cards(void* card) {
  meet(&b, *(Card*)card);
  *(Card*)card = card_of(&b);
}

pid_t open_two_processes(void) {
  int ends[2];
  OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
  CHECK((peer_pid = fork()) >= 0);
  peer_socket = ends[peer_pid == 0];
  close(ends[peer_pid != 0]);
  if (peer_pid == 0) serve();

  a = open_side("udma0", mode);
  Card card = card_of(&a);
  on_peer(swap_cards, &card, sizeof card);
  meet(&a, card);
  return peer_pid;
}

void close_two_processes(void) {
  int status;
  close_side(&a);
  close(peer_socket);
  EQUAL(waitpid(peer_pid, &status, 0), peer_pid);
  EQUAL(status, 0);
}

int main(int argc, char** argv) {
  if (argc > 2 && strcmp(argv[2], "rc") == 0) mode = URMA_TM_RC;
  if (argc > 2 && strcmp(argv[2], "um") == 0) mode = URMA_TM_UM;
  OK(urma_register_log_func(keep_log));
  for (size_t i = 0; argc > 1 && i < case_count; ++i) {
    if (strcmp(argv[1], cases[i].name) != 0) continue;
    cases[i].body();
    puts("passed");
    return 0;
  }
  fputs("usage: conformance CASE [rm|rc|um], where CASE is one of\n", stderr);
  for (size_t i = 0; i < case_count; ++i) fprintf(stderr, "  %s\n", cases[i].name);
  return 2;
}
