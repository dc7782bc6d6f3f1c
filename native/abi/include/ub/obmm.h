/* OBMM's flags and limits. softub has no /dev/obmm, so there are no ioctls here. */
#ifndef SOFTUB_UB_OBMM_H
#define SOFTUB_UB_OBMM_H

#include <linux/types.h>

#define OBMM_MAX_LOCAL_NUMA_NODES 16
#define OBMM_MAX_PRIV_LEN 512

#define OBMM_EXPORT_FLAG_ALLOW_MMAP 0x1UL
#define OBMM_EXPORT_FLAG_FAST 0x2UL

#define OBMM_IMPORT_FLAG_ALLOW_MMAP 0x1UL
#define OBMM_IMPORT_FLAG_PREIMPORT 0x2UL
#define OBMM_IMPORT_FLAG_NUMA_REMOTE 0x4UL

#define OBMM_SWITCH_FLAG_KEEP_OLD_ALIVE 0x1UL

/* Bits of the offset that is given to mmap. */
#define OBMM_MMAP_FLAG_HUGETLB_PMD (1UL << 63)
#define OBMM_MMAP_FLAG_HUGETLB_PUD (1UL << 62)
#define OBMM_MMAP_FLAG_SWITCH_OLD (1UL << 61)
#define OBMM_MMAP_FLAG_SWITCH_NEW (1UL << 60)

/* What a device's switch_state file holds. */
enum obmm_switch_state {
  OBMM_SWITCH_STATE_IDLE,
  OBMM_SWITCH_STATE_SWAPPING,
  OBMM_SWITCH_STATE_AWAIT_READY,
  OBMM_SWITCH_STATE_FINISHING,
  OBMM_SWITCH_STATE_STRANDED
};

#endif
