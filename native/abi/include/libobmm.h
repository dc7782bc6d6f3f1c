/*
 * The OBMM API, served in software by softub.
 *
 * A call that returns a mem_id fails with OBMM_INVALID_MEMID, and any other with -1. Both set
 * errno. To use a region, open /dev/obmm_shmdev<id> and map it with MAP_SHARED.
 */
#ifndef SOFTUB_LIBOBMM_H
#define SOFTUB_LIBOBMM_H

#include <stddef.h>
#include <stdint.h>
#include <ub/obmm.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MAX_NUMA_NODES 16
#define OBMM_INVALID_MEMID 0

typedef uint64_t mem_id;

/* EIDs have their low byte first. */
struct obmm_mem_desc {
  uint64_t addr;
  uint64_t length;
  uint8_t seid[16];
  uint8_t deid[16];
  uint32_t tokenid;
  uint32_t scna;
  uint32_t dcna;
  uint16_t priv_len;
  uint8_t priv[];
};

struct obmm_preimport_info {
  uint64_t pa;
  uint64_t length;
  int base_dist;
  int numa_id;
  uint8_t seid[16];
  uint8_t deid[16];
  uint32_t scna;
  uint32_t dcna;
  uint16_t priv_len;
  uint8_t priv[];
};

struct obmm_switch_import_target {
  uint64_t pa;
  uint32_t scna;
  uint32_t dcna;
  uint8_t seid[16];
  uint8_t deid[16];
  int base_dist;
};

struct obmm_switch_export_target {
  size_t size[OBMM_MAX_LOCAL_NUMA_NODES];
  int node_count;
  unsigned long export_flags;
};

/*
 * Makes zeroed memory, with a multiple of 2 MiB for each NUMA node. desc->deid must not be zero.
 * It fills in addr, length, tokenid and deid, which an importer passes on unchanged.
 */
mem_id obmm_export(const size_t length[OBMM_MAX_LOCAL_NUMA_NODES], unsigned long flags,
                   struct obmm_mem_desc* desc);
int obmm_unexport(mem_id id, unsigned long flags);

/* Imports all or part of an export. softub serves OBMM_IMPORT_FLAG_ALLOW_MMAP only. */
mem_id obmm_import(const struct obmm_mem_desc* desc, unsigned long flags, int base_dist, int* numa);
int obmm_unimport(mem_id id, unsigned long flags);

/* Sets this process's right to the mapped pages [start, end): PROT_NONE, _READ or _WRITE. */
int obmm_set_ownership(int fd, void* start, void* end, int prot);

/* The results may be NULL. */
int obmm_query_memid_by_pa(unsigned long pa, mem_id* id, unsigned long* offset);
int obmm_query_pa_by_memid(mem_id id, unsigned long offset, unsigned long* pa);

/* The rest need the kernel, and fail with EOPNOTSUPP. */
mem_id obmm_export_useraddr(int pid, void* va, size_t length, unsigned long flags,
                            struct obmm_mem_desc* desc);
int obmm_preimport(struct obmm_preimport_info* info, unsigned long flags);
int obmm_unpreimport(const struct obmm_preimport_info* info, unsigned long flags);
int obmm_switch_begin_import(mem_id id, unsigned long flags,
                             const struct obmm_switch_import_target* target, const void* priv,
                             uint16_t priv_len);
int obmm_switch_begin_export(mem_id id, unsigned long flags,
                             const struct obmm_switch_export_target* target,
                             struct obmm_mem_desc* desc, const void* priv, uint16_t priv_len);
int obmm_switch_end(mem_id id, int success);

#ifdef __cplusplus
}
#endif

#endif
