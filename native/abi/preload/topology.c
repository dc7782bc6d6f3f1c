// urma_ping refuses a destination that is not in the topology, but its request does not say which
// one it wants, and a flat fabric has no list of endpoints. So the topology is one node that holds
// every EID on the command line. Whether anyone is there is then for the ping to find out.

#include "topology.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "urma_api.h"

enum { kMaxDevices = 256 };

struct entity {
  uint32_t chip_id;
  uint32_t die_id;
  uint32_t entity_id;
  uint8_t primary_eid[URMA_EID_SIZE];
  uint8_t ports[288];
};

struct device {
  uint8_t bonding_eid[URMA_EID_SIZE];
  struct entity entities[2];
};

struct node {
  uint8_t identity_and_links[340];
  struct device devices[kMaxDevices];
};

struct topology_query {
  int32_t node_index;
  uint32_t node_count;
  struct node node;
};

_Static_assert(sizeof(struct node) == 166228, "the layout is the kernel's");

// Each EID is its own bonding EID and its own entity, or urma_ping would swap it for another.
static void add_eid(struct node* node, const urma_eid_t* eid) {
  for (uint32_t i = 0; i < kMaxDevices; ++i) {
    struct device* device = &node->devices[i];
    if (device->entities[0].entity_id != 0) continue;
    device->entities[0].entity_id = i + 1;
    memcpy(device->entities[0].primary_eid, eid->raw, URMA_EID_SIZE);
    memcpy(device->bonding_eid, eid->raw, URMA_EID_SIZE);
    return;
  }
}

// Takes the three forms that urma_ping does: IPv6 text, dotted IPv4 and an integer.
static bool parse_eid(const char* text, urma_eid_t* eid) {
  if (inet_pton(AF_INET6, text, eid->raw) == 1) return true;

  eid->in4.reserved = 0;
  eid->in4.prefix = htonl(URMA_IPV4_MAP_IPV6_PREFIX);
  if (inet_pton(AF_INET, text, &eid->in4.addr) == 1) return true;

  char* end = NULL;
  const unsigned long number = strtoul(text, &end, 0);
  eid->in4.addr = htonl((uint32_t)number);
  return end != text && *end == '\0' && number <= UINT32_MAX;
}

static void add_command_line_eids(struct node* node) {
  FILE* file = fopen("/proc/self/cmdline", "re");
  if (file == NULL) return;

  char* word = NULL;
  size_t capacity = 0;
  while (getdelim(&word, &capacity, '\0', file) > 0) {
    urma_eid_t eid;
    if (parse_eid(word, &eid)) add_eid(node, &eid);
  }
  free(word);
  fclose(file);
}

// Without -I, urma_ping sends from a device named bonding_dev*, and looks its EID up here too.
static void add_source_eids(struct node* node) {
  __typeof__(&urma_get_device_list) get_devices = dlsym(RTLD_DEFAULT, "urma_get_device_list");
  __typeof__(&urma_free_device_list) free_devices = dlsym(RTLD_DEFAULT, "urma_free_device_list");
  __typeof__(&urma_get_eid_list) get_eids = dlsym(RTLD_DEFAULT, "urma_get_eid_list");
  __typeof__(&urma_free_eid_list) free_eids = dlsym(RTLD_DEFAULT, "urma_free_eid_list");
  if (!get_devices || !free_devices || !get_eids || !free_eids) return;

  int device_count = 0;
  urma_device_t** devices = get_devices(&device_count);
  if (devices == NULL) return;

  static const char prefix[] = "bonding_dev";
  for (int i = 0; i < device_count; ++i) {
    if (strncmp(devices[i]->name, prefix, sizeof prefix - 1) != 0) continue;
    uint32_t eid_count = 0;
    urma_eid_info_t* eids = get_eids(devices[i], &eid_count);
    if (eids == NULL) continue;
    if (eid_count > 0) add_eid(node, &eids[0].eid);
    free_eids(eids);
  }
  free_devices(devices);
}

bool answer_topology_query(struct topology_query* query) {
  if (query->node_index != 0) return false;

  query->node_count = 1;
  memset(&query->node, 0, sizeof query->node);
  add_command_line_eids(&query->node);
  add_source_eids(&query->node);
  return true;
}
