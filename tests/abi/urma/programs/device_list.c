// Stands in for liburma's device listing: udma0 has the EID fe80::1, and bonding_dev_0 fe80::2.

#include <urma_api.h>

static urma_device_t devices[] = {{.name = "udma0"}, {.name = "bonding_dev_0"}};
static urma_device_t* list[] = {&devices[0], &devices[1]};
static urma_eid_info_t eids[] = {{.eid.raw = {0xfe, 0x80, [15] = 1}},
                                 {.eid.raw = {0xfe, 0x80, [15] = 2}}};

urma_device_t** urma_get_device_list(int* count) {
  *count = 2;
  return list;
}

urma_eid_info_t* urma_get_eid_list(urma_device_t* dev, uint32_t* count) {
  *count = 1;
  return &eids[dev - devices];
}

void urma_free_device_list(urma_device_t** unused) {}
void urma_free_eid_list(urma_eid_info_t* unused) {}
