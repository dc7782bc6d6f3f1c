// The library as a whole, its devices and their EIDs.
#include <endian.h>

#include <algorithm>
#include <cstdio>

#include "abi/urma/handles.hpp"
#include "device/config/text.hpp"
#include "device/drivers/open.hpp"

namespace softub::urma {
namespace {

constexpr std::uint32_t max_entities = 256;

std::vector<std::unique_ptr<DeviceEntry>> parse_devices(const std::string& text) {
  std::vector<std::unique_ptr<DeviceEntry>> devices;
  std::uint32_t total = 0;
  for (const std::string& item : split(text, ',')) {
    if (item.empty()) continue;
    const std::vector<std::string> parts = split(item, ':');
    const std::string& name = parts[0];
    const auto plain = [](unsigned char c) {
      return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
    };
    const auto count = parts.size() == 2 ? parse_number<std::uint16_t>(parts[1]) : 1;
    if (name.empty() || name.size() >= URMA_MAX_NAME || !std::ranges::all_of(name, plain) ||
        parts.size() > 2 || !count || *count == 0) {
      reject(quoted(item) + " is not NAME or NAME:EIDS, as in udma0,udma1:4");
    }
    if (std::ranges::any_of(devices, [&](const auto& other) { return name == other->name; })) {
      reject(quoted(name) + " is given twice");
    }
    total += *count;
    if (total > max_entities) reject("a process has at most 256 EIDs");

    DeviceEntry& device = *devices.emplace_back(std::make_unique<DeviceEntry>());
    name.copy(device.name, sizeof device.name - 1);
    ("/dev/uburma/" + name).copy(device.path, sizeof device.path - 1);
    device.type = URMA_TRANSPORT_UB;
    device.eid_count = *count;
  }
  if (devices.empty()) reject("it names no device");
  return devices;
}

// Nobody looks in syslog for a mistake in their own environment.
template <typename Body>
void loudly(Body body) {
  try {
    body();
  } catch (const std::runtime_error& error) {
    std::fprintf(stderr, "softub: %s\n", error.what());
    throw;
  }
}

void load_devices(Library& state) {
  const char* text = std::getenv("SOFTUB_DEVICES");
  const std::string names = text != nullptr && *text != '\0' ? text : "udma0";
  try {
    if (names.size() > max_setting_size) reject("it is longer than 4096 characters");
    state.devices = parse_devices(names);
  } catch (const Error& error) {
    reject("SOFTUB_DEVICES=" + quoted(names) + ": " + error.what());
  }
}

DeviceEntry& known(const Library& state, const urma_device_t* device) {
  for (const auto& entry : state.devices) {
    if (entry.get() == device) return *entry;
  }
  refuse("dev is not from this process's device list");
}

const std::vector<std::unique_ptr<DeviceEntry>>& listed(const Library& state) {
  require(state.initialised, "there are no devices before urma_init", ENODEV);
  return state.devices;
}

// If SOFTUB_ADDRESS has a port, the process's EIDs take that one and those after it. The
// first takes SOFTUB_NAME, and the others that name with .1, .2 and so on.
void open_entities(const Library& state, DeviceEntry& device) {
  std::uint32_t number = 0;
  for (auto other = state.devices.begin(); other->get() != &device; ++other)
    number += (*other)->eid_count;
  while (device.entities.size() < device.eid_count) {
    loudly([&] {
      Settings settings = Settings::read({});
      settings.like_hardware = true;
      const std::size_t place = number + device.entities.size();
      if (place != 0 && settings.placement.contains("name")) {
        settings.placement["name"].append(".").append(std::to_string(place));
      }
      if (port_of(settings.address) != 0) {
        const std::size_t port = port_of(settings.address) + place;
        if (port > 0xFFFF) reject("SOFTUB_ADDRESS leaves too few ports for this process's EIDs");
        settings.address = with_port(settings.address, port);
      }
      device.entities.push_back(std::make_shared<Entity>(Entity{open_live(settings)}));
    });
  }
}

void describe(urma_device_cap_t& cap) {
  auto& feature = cap.feature.bs;
  feature.oor = feature.selective_retrans = feature.jetty_grp = feature.error_suspend = 1;
  feature.muti_seg_per_token_id = feature.ctp_en = feature.non_pin = 1;
  cap.max_jfc = cap.max_jfs = cap.max_jfr = cap.max_jetty = cap.max_jetty_grp = max_queues;
  cap.max_jetty_in_jetty_grp = max_group_members;
  cap.max_jfc_depth = max_jfc_depth;
  cap.max_jfs_depth = cap.max_jfr_depth = max_queue_depth;
  cap.max_jfs_inline_len = max_inline_size;
  cap.max_jfs_sge = cap.max_jfs_rsge = max_send_sges;
  cap.max_jfr_sge = max_receive_sges;
  cap.max_msg_size = max_send_size;
  cap.max_read_size = cap.max_write_size = max_transfer_size;
  cap.max_cas_size = 16;
  cap.max_fetch_and_add_size = 8;
  cap.atomic_feat.bs.cas = cap.atomic_feat.bs.fetch_and_add = 1;
  cap.trans_mode = URMA_TM_RM | URMA_TM_RC | URMA_TM_UM;
  cap.congestion_ctrl_alg = URMA_CC_NONE;
  cap.ceq_cnt = cap.max_tp_in_tpg = cap.max_netaddr_cnt = 1;
  cap.page_size_cap = 4096;
  cap.max_oor_cnt = Profile().reorder_window;
  cap.rm_order_cap.bs.oi = cap.rc_order_cap.bs.ot = cap.rc_order_cap.bs.ol = 1;
  cap.rm_tp_cap.bs.rtp = cap.rm_tp_cap.bs.ctp = cap.rc_tp_cap.bs.rtp = cap.rc_tp_cap.bs.ctp = 1;
  cap.um_tp_cap.bs.utp = cap.um_tp_cap.bs.ctp = 1;
  // Programs look for a priority with exactly one of RTP, CTP and UTP.
  for (std::uint32_t priority = 0; priority < URMA_MAX_PRIORITY_CNT; ++priority) {
    cap.priority_info[priority].SL = priority;
    cap.priority_info[priority].tp_type.value = 1U << (priority % 3);
  }
}

}  // namespace

// A forked child starts afresh, since the parent's devices and even its lock are not its own.
Library& library() {
  using Slot = std::atomic<Library*>;
  static void* const shared =
      process_wide("urma library", []() -> void* { return new Slot(new Library); });
  Slot& slot = *static_cast<Slot*>(shared);
  Library* current = slot.load();
  if (!current->stamp.inherited()) return *current;
  auto fresh = std::make_unique<Library>();
  return slot.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

Eid to_eid(const urma_eid_t& eid) {
  return {be64toh(eid.in6.subnet_prefix), be64toh(eid.in6.interface_id)};
}

urma_eid_t to_urma(Eid eid) { return {.in6 = {htobe64(eid.high), htobe64(eid.low)}}; }

std::shared_ptr<Entity> entity_of(const Control& control, const urma_device_t* dev,
                                  std::uint32_t index) {
  DeviceEntry& device = known(control.state(), dev);
  require_range("eid_index", index, 0, device.eid_count - 1);
  open_entities(control.state(), device);
  return device.entities[index];
}

SOFTUB_EXPORT urma_status_t urma_init(urma_init_attr_t* /*attr*/) {
  // Programs call it again on purpose, so that is not logged.
  bool again = false;
  const urma_status_t status = status_call(__func__, [&] {
    const Control control;
    Library& state = control.state();
    again = state.initialised;
    if (again) return;
    loudly([&] {
      Settings::read({});
      if (state.devices.empty()) load_devices(state);
    });
    state.initialised = true;
  });
  return again ? URMA_EEXIST : status;
}

SOFTUB_EXPORT urma_status_t urma_uninit() {
  return status_call(__func__, [] { Control().state().initialised = false; });
}

SOFTUB_EXPORT urma_status_t urma_get_uasid(uint32_t* uasid) {
  return status_call(__func__, [&] { given(uasid, "uasid") = 0; });
}

SOFTUB_EXPORT urma_device_t** urma_get_device_list(int* count) {
  return pointer_call(__func__, [&] {
    given(count, "num_devices") = 0;
    const Control control;
    const auto& devices = listed(control.state());
    auto** list = allocate<urma_device_t*>(devices.size());
    for (const auto& device : devices) list[(*count)++] = device.get();
    return list;
  });
}

SOFTUB_EXPORT void urma_free_device_list(urma_device_t** devices) {
  std::free(static_cast<void*>(devices));
}

SOFTUB_EXPORT urma_device_t* urma_get_device_by_name(char* name) {
  return pointer_call(__func__, [&]() -> urma_device_t* {
    const std::string wanted = &given(name, "dev_name");
    const Control control;
    for (const auto& device : listed(control.state())) {
      if (wanted == device->name) return device.get();
    }
    refuse("there is no device " + quoted(wanted) + "; SOFTUB_DEVICES names them", ENODEV);
  });
}

SOFTUB_EXPORT urma_device_t* urma_get_device_by_eid(urma_eid_t eid, urma_transport_type_t type) {
  return pointer_call(__func__, [&]() -> urma_device_t* {
    const Control control;
    for (const auto& device : listed(control.state())) {
      for (const auto& entity : device->entities) {
        if (type == device->type && entity->device->endpoint().eid == to_eid(eid))
          return device.get();
      }
    }
    refuse("no device of this process has that eid and type", ENODEV);
  });
}

SOFTUB_EXPORT urma_status_t urma_query_device(urma_device_t* dev, urma_device_attr_t* attr) {
  return status_call(__func__, [&] {
    const Control control;
    Device& first = *entity_of(control, dev, 0)->device;
    std::memset(&given(attr, "dev_attr"), 0, sizeof *attr);
    std::memcpy(attr->guid.raw, to_urma(first.endpoint().eid).raw, sizeof attr->guid.raw);
    describe(attr->dev_cap);
    attr->dev_cap.max_eid_cnt = known(control.state(), dev).eid_count;
    attr->reserved_jetty_id_max = first_assigned_id - 1;
    attr->port_cnt = 1;
    const Guard guard = first.lock();
    attr->port_attr[0] = {URMA_MTU_8192,
                          first.endpoint().plugged ? URMA_PORT_ACTIVE : URMA_PORT_DOWN,
                          URMA_LINK_X4, URMA_SP_100G, URMA_MTU_4096};
  });
}

SOFTUB_EXPORT urma_eid_info_t* urma_get_eid_list(urma_device_t* dev, uint32_t* count) {
  return pointer_call(__func__, [&] {
    given(count, "cnt") = 0;
    const Control control;
    DeviceEntry& device = known(control.state(), dev);
    open_entities(control.state(), device);
    auto* list = allocate<urma_eid_info_t>(device.eid_count);
    for (const auto& entity : device.entities) {
      list[*count] = {to_urma(entity->device->endpoint().eid), *count};
      ++*count;
    }
    return list;
  });
}

SOFTUB_EXPORT void urma_free_eid_list(urma_eid_info_t* eids) { std::free(eids); }

}  // namespace softub::urma
