// URMA status codes, opcodes, flag values and queue options.

#ifndef SOFTUB_URMA_OPCODE_H_
#define SOFTUB_URMA_OPCODE_H_

#include <errno.h>

#ifdef __cplusplus
extern "C" {
#endif

// ---- Status codes ----

// Failures are positive.
typedef int urma_status_t;

#define URMA_SUCCESS 0
#define URMA_EAGAIN EAGAIN
#define URMA_ENOMEM ENOMEM
#define URMA_ENOPERM EPERM
#define URMA_ETIMEOUT ETIMEDOUT
#define URMA_EINVAL EINVAL
#define URMA_EEXIST EEXIST
#define URMA_EINPROGRESS EINPROGRESS
#define URMA_FAIL 0x1000

// ---- Segment flags ----

// Token policies.
#define URMA_TOKEN_NONE 0
#define URMA_TOKEN_PLAIN_TEXT 1
#define URMA_TOKEN_SIGNED 2
#define URMA_TOKEN_ALL_ENCRYPTED 3
#define URMA_TOKEN_RESERVED 4

#define URMA_TOKEN_ID_INVALID 0
#define URMA_TOKEN_ID_VALID 1
#define URMA_DSVA_DISABLE 0
#define URMA_DSVA_ENABLE 1
#define URMA_NON_CACHEABLE 0
#define URMA_CACHEABLE 1

// LOCAL_ONLY excludes the rest, WRITE needs READ, and ATOMIC needs both.
#define URMA_ACCESS_LOCAL_ONLY 0x1
#define URMA_ACCESS_READ 0x2
#define URMA_ACCESS_WRITE 0x4
#define URMA_ACCESS_ATOMIC 0x8

#define URMA_LOCAL_MEMORY 0
#define URMA_REMOTE_MEMORY 1
#define URMA_SEG_NOMAP 0
#define URMA_SEG_MAPPED 1
#define URMA_ADDR_TYPE_MVA 0
#define URMA_ADDR_TYPE_UBVA 1

// ---- Work requests and completions ----

#define URMA_COMPLETE_ENABLE 1
#define URMA_COMPLETE_DISABLE 0
#define URMA_COMPLETE_TYPE_JFC 0
#define URMA_COMPLETE_TYPE_CF 1
#define URMA_DEPENDENCY_NONE 0
#define URMA_DEPENDENCY_FIRST 1
#define URMA_DEPENDENCY_DELAY 2
#define URMA_NOTIFY_DISABLE 0
#define URMA_NOTIFY_ENABLE 1
#define URMA_NOTIFY_TYPE_JFC 0
#define URMA_NOTIFY_TYPE_RVA 1
#define URMA_INLINE_DISABLE 0
#define URMA_INLINE_ENABLE 1
#define URMA_SOLICITED_DISABLE 0
#define URMA_SOLICITED_ENABLE 1
#define URMA_FENCE_DISABLE 0
#define URMA_FENCE_ENABLE 1
#define URMA_REGULAR 1
#define URMA_IRREGULAR 0

// Whether a request may execute before earlier ones on its queue.
typedef enum urma_place_order {
  URMA_NO_ORDER = 0,
  URMA_RELAX_ORDER = 1,
  URMA_STRONG_ORDER = 2,
} urma_place_order_t;

// What a send-side work request does.
typedef enum urma_opcode {
  URMA_OPC_WRITE = 0x0,
  URMA_OPC_WRITE_IMM = 0x1,
  URMA_OPC_WRITE_NOTIFY = 0x2,
  URMA_OPC_READ = 0x10,
  URMA_OPC_CAS = 0x20,
  URMA_OPC_SWAP = 0x21,
  URMA_OPC_FADD = 0x22,
  URMA_OPC_FSUB = 0x23,
  URMA_OPC_FAND = 0x24,
  URMA_OPC_FOR = 0x25,
  URMA_OPC_FXOR = 0x26,
  URMA_OPC_SEND = 0x40,
  URMA_OPC_SEND_IMM = 0x41,
  URMA_OPC_SEND_INVALIDATE = 0x42,
  URMA_OPC_NOP = 0x51,
  URMA_OPC_WRITE_ATOMIC = 0x60,
  URMA_OPC_FLUSH_DMA = 0x80,
  URMA_OPC_LAST = 0x81,
} urma_opcode_t;

// How a work request ended.
typedef enum urma_cr_status {
  URMA_CR_SUCCESS = 0,
  URMA_CR_UNSUPPORTED_OPCODE_ERR = 1,
  URMA_CR_LOC_LEN_ERR = 2,
  URMA_CR_LOC_OPERATION_ERR = 3,
  URMA_CR_LOC_ACCESS_ERR = 4,
  URMA_CR_REM_RESP_LEN_ERR = 5,
  URMA_CR_REM_UNSUPPORTED_REQ_ERR = 6,
  URMA_CR_REM_OPERATION_ERR = 7,
  URMA_CR_REM_ACCESS_ABORT_ERR = 8,
  URMA_CR_ACK_TIMEOUT_ERR = 9,
  URMA_CR_RNR_RETRY_CNT_EXC_ERR = 10,
  URMA_CR_WR_FLUSH_ERR = 11,       // Had started when the queue entered ERROR.
  URMA_CR_WR_SUSPEND_DONE = 12,    // A marker, tied to no request.
  URMA_CR_WR_FLUSH_ERR_DONE = 13,  // A marker, tied to no request.
  URMA_CR_WR_UNHANDLED = 14,       // Never started; returned by the flush calls.
  URMA_CR_LOC_DATA_POISON = 15,
  URMA_CR_REM_DATA_POISON = 16,
} urma_cr_status_t;

// What consumed a receive.
typedef enum urma_cr_opcode {
  URMA_CR_OPC_SEND = 0,
  URMA_CR_OPC_SEND_WITH_IMM = 1,
  URMA_CR_OPC_SEND_WITH_INV = 2,
  URMA_CR_OPC_WRITE_WITH_IMM = 3,
  URMA_CR_OPC_FLUSH_WRITE = 4,
} urma_cr_opcode_t;

typedef enum urma_async_event_type {
  URMA_EVENT_JFC_ERR = 0,
  URMA_EVENT_JFS_ERR = 1,
  URMA_EVENT_JFR_ERR = 2,
  URMA_EVENT_JFR_LIMIT = 3,
  URMA_EVENT_JETTY_ERR = 4,
  URMA_EVENT_JETTY_LIMIT = 5,
  URMA_EVENT_JETTY_GRP_ERR = 6,
  URMA_EVENT_PORT_ACTIVE = 7,
  URMA_EVENT_PORT_DOWN = 8,
  URMA_EVENT_DEV_FATAL = 9,
  URMA_EVENT_EID_CHANGE = 10,
  URMA_EVENT_ELR_ERR = 11,
  URMA_EVENT_ELR_DONE = 12,
} urma_async_event_type_t;

// ---- Queues ----

#define URMA_NO_TAG_MATCHING 0
#define URMA_WITH_TAG_MATCHING 1
#define URMA_NONPOST_LS 0
#define URMA_POST_LS 1
#define URMA_NO_SHARE_JFR 0
#define URMA_SHARE_JFR 1

#define URMA_TYPICAL_RNR_RETRY 7
#define URMA_TYPICAL_ERR_TIMEOUT 17
#define URMA_TYPICAL_MIN_RNR_TIMER 12
#define URMA_MAX_PRIORITY 15

typedef enum urma_jfc_state {
  URMA_JFC_STATE_INVALID = 0,
  URMA_JFC_STATE_VALID = 1,
  URMA_JFC_STATE_ERROR = 2,
} urma_jfc_state_t;

typedef enum urma_jetty_state {
  URMA_JETTY_STATE_RESET = 0,
  URMA_JETTY_STATE_READY = 1,
  URMA_JETTY_STATE_SUSPENDED = 2,
  URMA_JETTY_STATE_ERROR = 3,
} urma_jetty_state_t;

typedef enum urma_jfr_state {
  URMA_JFR_STATE_RESET = 0,
  URMA_JFR_STATE_READY = 1,
  URMA_JFR_STATE_ERROR = 2,
} urma_jfr_state_t;

// Options of urma_set_jfs_opt and urma_get_jfs_opt.
#define URMA_JFS_DEPTH 1
#define URMA_JFS_FLAG 2
#define URMA_JFS_TRANS_MODE 3
#define URMA_JFS_PRIORITY 4
#define URMA_JFS_MAX_SGE 5
#define URMA_JFS_MAX_RSGE 6
#define URMA_JFS_MAX_INLINE_DATA 7
#define URMA_JFS_RNR_RETRY 8
#define URMA_JFS_ERR_TIMEOUT 9
#define URMA_JFS_BIND_JFC 10
#define URMA_JFS_USER_CTX 11
#define URMA_JFS_SQE_BASE_ADDR 12
#define URMA_JFS_ID 13
#define URMA_JFS_DB_ADDR 14
#define URMA_JFS_DB_STATUS 15
#define URMA_JFS_PI 16
#define URMA_JFS_PI_TYPE 17
#define URMA_JFS_CI 18
#define URMA_JFS_FULL_CTX 19

// Options of urma_set_jfr_opt and urma_get_jfr_opt.
#define URMA_JFR_DEPTH 0x1001
#define URMA_JFR_FLAG 0x1002
#define URMA_JFR_TRANS_MODE 0x1003
#define URMA_JFR_MAX_SGE 0x1004
#define URMA_JFR_MIN_RNR_TIMER 0x1005
#define URMA_JFR_BIND_JFC 0x1006
#define URMA_JFR_TOKEN_VALUE 0x1007
#define URMA_JFR_USER_CTX 0x1008
#define URMA_JFR_RQE_BASE_ADDR 0x1009
#define URMA_JFR_ID 0x100a
#define URMA_JFR_DB_ADDR 0x100b
#define URMA_JFR_DB_STATUS 0x100c
#define URMA_JFR_PI 0x100d
#define URMA_JFR_PI_TYPE 0x100e
#define URMA_JFR_CI 0x100f
#define URMA_JFR_FULL_CTX 0x1010

// Options of urma_set_jfc_opt and urma_get_jfc_opt.
#define URMA_JFC_DEPTH 0x2001
#define URMA_JFC_CEQN 0x2002
#define URMA_JFC_FLAG 0x2003
#define URMA_JFC_BIND_JFCE 0x2004
#define URMA_JFC_USER_CTX 0x2005
#define URMA_JFC_CQE_BASE_ADDR 0x2006
#define URMA_JFC_ID 0x2007
#define URMA_JFC_DB_ADDR 0x2008
#define URMA_JFC_DB_STATUS 0x2009
#define URMA_JFC_PI 0x200a
#define URMA_JFC_PI_TYPE 0x200b
#define URMA_JFC_CI 0x200c
#define URMA_JFC_FULL_CTX 0x200d

// Options of urma_set_jetty_opt and urma_get_jetty_opt.
#define URMA_JETTY_ID 0x3001
#define URMA_JETTY_FLAG 0x3002
#define URMA_JETTY_BIND_JFR 0x3003
#define URMA_JETTY_BIND_RX_JFC 0x3004
#define URMA_JETTY_BIND_JTG 0x3005
#define URMA_JETTY_USER_CTX 0x3006
#define URMA_JETTY_FULL_CTX 0x3007

#ifdef __cplusplus
}
#endif

#endif  // SOFTUB_URMA_OPCODE_H_
