// Each handle is the public struct, which programs read, followed by what softub keeps.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "abi/urma/call.hpp"
#include "device/queues/jetty.hpp"

namespace softub::urma {

// What urma_query_device reports, and the other calls enforce.
inline constexpr std::uint32_t max_jfc_depth = 1U << 20;
inline constexpr std::uint32_t max_send_sges = 13;
inline constexpr std::uint32_t max_receive_sges = 13;
inline constexpr std::uint32_t max_inline_size = 208;
inline constexpr std::uint32_t max_transfer_size = 256U << 20;

// Queues, segments, token ids and imports together.
inline constexpr std::uint32_t max_context_handles = 1U << 20;

// One EID of a device, and the controller behind it.
struct Entity {
  std::shared_ptr<Device> device;
  // Under the device's lock: registered segments, and each one's end by its start.
  std::unordered_set<const urma_target_seg_t*> segments;
  std::multimap<std::uint64_t, std::uint64_t> ranges;
};

struct DeviceEntry : urma_device_t {
  std::uint32_t eid_count = 1;
  // Made when first listed, and kept for the life of the process.
  std::vector<std::shared_ptr<Entity>> entities;
};

// Control calls hold `mutex` throughout, and take a device's lock inside it. Data calls take only
// the device's lock.
struct Library {
  enum class Kind : std::uint8_t {
    context,
    jfce,
    jfc,
    jfs,
    jfr,
    jetty,
    group,
    target,
    segment,
    token
  };

  std::mutex mutex;
  ForkStamp stamp;
  bool initialised = false;
  std::vector<std::unique_ptr<DeviceEntry>> devices;
  // So that a control call can refuse a handle that was already released.
  std::unordered_map<const void*, Kind> handles;
};

Library& library();

struct Context : urma_context_t {
  static constexpr auto kind = Library::Kind::context;
  Device& device() const { return *entity->device; }

  std::shared_ptr<Entity> entity;
  std::shared_ptr<AsyncEvents> events;
  std::uint32_t children = 0;
  std::uint32_t last_jfc_id = 0;
  std::uint32_t jfc_count = 0;
  std::uint32_t jfr_count = 0;
  std::uint32_t group_count = 0;
  std::map<std::uint64_t, std::pair<std::uint32_t, urma_tp_attr_value_t>> tp_attributes;
};

struct Jfce : urma_jfce_t {
  static constexpr auto kind = Library::Kind::jfce;
  std::shared_ptr<EventChannel> channel;
  std::uint32_t users = 0;
};

// What every queue and group has. The counts of events are under the device's lock.
struct Queue {
  std::uint32_t users = 0;
  std::uint32_t async_events_given = 0;
};

struct Jfc : urma_jfc_t, Queue {
  static constexpr auto kind = Library::Kind::jfc;
  std::shared_ptr<CompletionQueue> queue;
  std::uint32_t events_given = 0;
  urma_jfc_attr_t moderation{};
};

struct Jfr : urma_jfr_t, Queue {
  static constexpr auto kind = Library::Kind::jfr;
  std::shared_ptr<ReceiveQueue> queue;
};

struct Jfs : urma_jfs_t, Queue {
  static constexpr auto kind = Library::Kind::jfs;
  std::shared_ptr<Jetty> sender;
};

struct JettyHandle : urma_jetty_t, Queue {
  static constexpr auto kind = Library::Kind::jetty;
  std::shared_ptr<Jetty> sender;
};

struct Group : urma_jetty_grp_t, Queue {
  static constexpr auto kind = Library::Kind::group;
  std::array<urma_jetty_t*, max_group_members> members{};
};

struct RemoteQueue : urma_target_jetty_t {
  static constexpr auto kind = Library::Kind::target;
  std::shared_ptr<Target> target;
  std::uint32_t token = 0;
  std::uint32_t binders = 0;
  // Segments that requests named by `user_tseg`, by TokenID and value. Under the device's lock.
  std::map<std::pair<std::uint32_t, std::uint32_t>, std::shared_ptr<Target>> named_segments;
};

struct TokenId : urma_token_id_t {
  static constexpr auto kind = Library::Kind::token;
  std::uint32_t users = 0;
};

// A registered segment, or with `target` an imported one.
struct Segment : urma_target_seg_t {
  static constexpr auto kind = Library::Kind::segment;
  std::shared_ptr<Target> target;
  std::uint32_t token_value = 0;
  // Set if the library chose its token id.
  std::unique_ptr<TokenId> own_token_id;
};

// A completion's user pointer says in its lowest bit whether it is a Jetty's.
inline void* tagged(urma_jetty_t* jetty) { return reinterpret_cast<char*>(jetty) + 1; }
inline bool is_jetty(const void* user) { return (reinterpret_cast<std::uintptr_t>(user) & 1) != 0; }
inline void* untagged(void* user) { return static_cast<char*>(user) - (is_jetty(user) ? 1 : 0); }

template <typename Public>
Context& context_of(const Public& handle) {
  return *static_cast<Context*>(handle.urma_ctx);
}

// For data calls, which trust that a handle that is not NULL is alive.
template <typename Handle, typename Public>
Handle& as(Public* handle, const char* name) {
  return static_cast<Handle&>(given(handle, name));
}

// A control call in progress.
class Control {
 public:
  Control() : library_(library()), lock_(library_.mutex) {}

  template <typename Handle, typename Public>
  Handle& live(Public* handle, const char* name) const {
    const auto found = library_.handles.find(&given(handle, name));
    if (found == library_.handles.end() || found->second != Handle::kind) {
      refuse(std::string(name) + " was already released, was made before fork(), or is not one");
    }
    return static_cast<Handle&>(*handle);
  }

  // The same, for a handle that must belong to `context`.
  template <typename Handle, typename Public>
  Handle& live_in(const Context& context, Public* handle, const char* name) const {
    auto& found = live<Handle>(handle, name);
    if (found.urma_ctx != &context) refuse(std::string(name) + " belongs to another context");
    return found;
  }

  template <typename Public, typename Handle>
  Public* publish(std::unique_ptr<Handle> handle) const {
    library_.handles.emplace(static_cast<Public*>(handle.get()), Handle::kind);
    if constexpr (Handle::kind != Library::Kind::context) ++context_of(*handle).children;
    return handle.release();
  }

  template <typename Public, typename Handle>
  void destroy(Handle& handle) const {
    library_.handles.erase(static_cast<Public*>(&handle));
    if constexpr (Handle::kind != Library::Kind::context) --context_of(handle).children;
    delete &handle;
  }

  Library& state() const { return library_; }
  // For a wait, after which every handle must be checked again.
  void unlock() { lock_.unlock(); }
  void lock() { lock_.lock(); }

 private:
  Library& library_;
  std::unique_lock<std::mutex> lock_;
};

template <typename Handle>
std::unique_ptr<Handle> new_handle(Context& context) {
  require(context.children < max_context_handles,
          "ctx already has 1,048,576 queues, segments, token ids and imports", URMA_ENOMEM);
  auto handle = std::make_unique<Handle>();
  handle->urma_ctx = &context;
  return handle;
}

std::shared_ptr<Entity> entity_of(const Control& control, const urma_device_t* dev,
                                  std::uint32_t index);
Eid to_eid(const urma_eid_t& eid);
urma_eid_t to_urma(Eid eid);
// The token that a policy calls for, if any.
std::optional<std::uint32_t> token_under(std::uint32_t policy, const urma_token_t* token);
// Resolves URMA_DEF_ORDER, and refuses a mode or an order that does not go with the other.
std::uint32_t resolve_order(urma_transport_mode_t mode, std::uint32_t order_type);

}  // namespace softub::urma
