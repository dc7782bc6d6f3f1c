// What the URMA test programs share: checks that end the program, and one end of a connection.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "softub_urma.h"

#define CHECK(condition) check(!!(condition), 1, #condition, __FILE__, __LINE__)
#define EQUAL(found, wanted) check((int64_t)(found), (int64_t)(wanted), #found, __FILE__, __LINE__)
#define OK(call) EQUAL(call, URMA_SUCCESS)
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum {
  MEMORY_SIZE = 1 << 20,
  DEPTH = 16,
  TOKEN = 0xACFE,
  ALL_ACCESS = URMA_ACCESS_READ | URMA_ACCESS_WRITE | URMA_ACCESS_ATOMIC,
  // For what must happen. Only a failing test waits this long.
  MAX_WAIT_MS = 30000,
  // For what must not happen.
  QUIET_MS = 20,
};

typedef struct {
  urma_transport_mode_t mode;
  urma_context_t* ctx;
  urma_jfce_t* jfce;
  urma_jfc_t* sent;
  urma_jfc_t* received;
  urma_jfr_t* jfr;
  urma_jetty_t* jetty;
  uint8_t* memory;
  urma_target_seg_t* seg;
  // After meet().
  urma_target_jetty_t* peer;
  urma_target_seg_t* remote;
} Side;

// What one side tells the other out of band.
typedef struct {
  urma_rjetty_t jetty;
  urma_seg_t seg;
} Card;

void check(int64_t found, int64_t wanted, const char* text, const char* file, int line);
int64_t now_ms(void);
bool readable(int fd, int timeout_ms);
void fill(uint8_t* memory, size_t size, uint64_t seed);

urma_context_t* open_context(const char* device, uint32_t eid_index);
// Its memory starts as noise that no other side has.
Side side_on(urma_context_t* ctx, urma_transport_mode_t mode);
Side open_side(const char* device, urma_transport_mode_t mode);
Card card_of(const Side* side);
void meet(Side* side, Card card);
// Deletes all but the context.
void clear_side(Side* side);
void close_side(Side* side);

// The configurations that side_on() uses, to vary.
urma_jfr_cfg_t jfr_config(const Side* side);
urma_jetty_cfg_t jetty_config(const Side* side);
urma_seg_cfg_t seg_config(void* memory, uint64_t size, uint32_t access);
urma_jetty_t* new_jetty(const Side* side, urma_jetty_cfg_t cfg);
urma_jfc_t* new_jfc(const Side* side, uint32_t depth);
urma_target_seg_t* new_seg(const Side* side, urma_seg_cfg_t cfg);
urma_target_seg_t* import_seg(const Side* side, urma_seg_t seg, uint32_t token);
urma_target_jetty_t* import_queue(const Side* side, urma_jetty_id_t id, urma_target_type_t type,
                                  uint32_t token);

urma_sge_t local_sge(const Side* side, uint64_t offset, uint32_t length);
urma_sge_t remote_sge(const Side* side, uint64_t offset, uint32_t length);
// A signalled request between two offsets, with room for more SGEs. It lasts for the thread's next
// 63 requests.
urma_jfs_wr_t* request(const Side* side, urma_opcode_t opcode, uint64_t local, uint64_t remote,
                       uint32_t length, uint64_t tag);
void post(const Side* side, urma_jfs_wr_t* wr);
// Posts one request and gives the status of its completion.
urma_cr_status_t run(const Side* side, urma_jfs_wr_t* wr);
void receive(const Side* side, uint64_t offset, uint32_t length, uint64_t tag);

urma_cr_t next_record(urma_jfc_t* jfc);
// The next record, which must have this tag and status.
#define RECORD(jfc, tag, status) expect_record(jfc, tag, status, __FILE__, __LINE__)
urma_cr_t expect_record(urma_jfc_t* jfc, uint64_t tag, urma_cr_status_t status, const char* file,
                        int line);
bool stays_empty(urma_jfc_t* jfc);
urma_status_t move_jetty(urma_jetty_t* jetty, urma_jetty_state_t state);
