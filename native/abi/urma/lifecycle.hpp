// The life of a JFC, JFS, JFR or Jetty. Creating one is allocating and activating it, and deleting
// it is the reverse. A `Kind` supplies:
//   Public, Handle, Config, name      its types, and what to call it in the log
//   config(handle), active(handle)    references to its fields
//   option(handle, number)            the bytes of one option, or none
//   activate(control, handle), deactivate(control, handle)
//   write_back(handle, config)        tells the caller what its configuration resolved to
#pragma once

#include <unistd.h>

#include "abi/urma/handles.hpp"

namespace softub::urma {

template <typename T>
ByteSpan bytes_of(T& field) {
  return std::as_writable_bytes(std::span(&field, 1));
}

// Needs the device's lock.
inline void drop_events_about(const Context& context, const void* handle) {
  context.events->erase_if([&](const AsyncEvent& event) { return untagged(event.user) == handle; });
}

// Waits until the program has acknowledged the events that it was given about a handle that is
// about to go. Those that it has not yet been given are dropped. Returns the device's lock, so that
// no more can be given. `check_unused` runs whenever the handle may have gained a user.
template <typename Public, typename Handle>
Guard await_acknowledgements(
    Control& control, Handle& handle, bool non_blocking,
    const std::function<void()>& check_unused = [] {}) {
  Context& context = context_of(handle);
  Device& device = context.device();
  Public* const pointer = &handle;
  const auto acknowledged = [&] {
    if constexpr (Handle::kind == Library::Kind::jfc) {
      if (static_cast<std::int32_t>(handle.events_given - handle.comp_events_acked) > 0)
        return false;
    }
    return static_cast<std::int32_t>(handle.async_events_given - handle.async_events_acked) <= 0;
  };

  const Instant deadline =
      monotonic_now() + (non_blocking ? 0s : device.endpoint().profile.timeout);
  while (true) {
    check_unused();
    if (Guard guard = device.lock(); acknowledged()) {
      drop_events_about(context, pointer);
      return guard;
    }
    require(monotonic_now() < deadline, "events that it raised have not been acknowledged",
            URMA_EAGAIN);
    // Whoever must acknowledge may first make control calls of their own.
    control.unlock();
    usleep(1000);
    control.lock();
    control.live<Handle>(pointer, "the handle");
  }
}

template <typename Kind>
struct Lifecycle {
  using Public = typename Kind::Public;
  using Handle = typename Kind::Handle;
  using Config = typename Kind::Config;

  static Public* create(const char* function, urma_context_t* ctx, Config* cfg) {
    return pointer_call(function, [&] {
      const Control control;
      auto handle = blank(control, ctx, cfg);
      Kind::activate(control, *handle);
      Kind::active(*handle) = true;
      Kind::write_back(*handle, *cfg);
      return control.publish<Public>(std::move(handle));
    });
  }

  static urma_status_t remove(const char* function, Public* pointer) {
    return status_call(function, [&] {
      Control control;
      Handle& handle = in_state(control, pointer, true);
      Kind::deactivate(control, handle);
      control.destroy<Public>(handle);
    });
  }

  static urma_status_t remove_batch(const char* function, Public** list, int count, Public** bad) {
    const urma_status_t checked = status_call(function, [&] {
      require(list != nullptr && count > 0 && bad != nullptr,
              "the array, its count or bad is wrong");
    });
    for (int i = 0; checked == URMA_SUCCESS && i < count; ++i) {
      if (const urma_status_t status = remove(function, list[i]); status != URMA_SUCCESS) {
        *bad = list[i];
        return status;
      }
    }
    return checked;
  }

  static urma_status_t allocate(const char* function, urma_context_t* ctx, Config* cfg,
                                Public** out) {
    return status_call(function, [&] {
      const Control control;
      given(out, Kind::name);
      *out = control.publish<Public>(blank(control, ctx, cfg));
    });
  }

  static urma_status_t set_active(const char* function, Public* pointer, bool active) {
    return status_call(function, [&] {
      Control control;
      Handle& handle = in_state(control, pointer, !active);
      active ? Kind::activate(control, handle) : Kind::deactivate(control, handle);
      Kind::active(handle) = active;
    });
  }

  static urma_status_t free(const char* function, Public* pointer) {
    return status_call(function, [&] {
      const Control control;
      control.destroy<Public>(in_state(control, pointer, false));
    });
  }

  static urma_status_t set_option(const char* function, Public* pointer, uint64_t opt, void* value,
                                  uint32_t len) {
    return status_call(function, [&] {
      const Control control;
      std::memcpy(option(in_state(control, pointer, false), opt, value, len), value, len);
    });
  }

  static urma_status_t get_option(const char* function, Public* pointer, uint64_t opt, void* value,
                                  uint32_t len) {
    return status_call(function, [&] {
      const Control control;
      std::memcpy(value, option(control.live<Handle>(pointer, Kind::name), opt, value, len), len);
    });
  }

  static Handle& in_state(const Control& control, Public* pointer, bool active) {
    auto& handle = control.live<Handle>(pointer, Kind::name);
    if (Kind::active(handle) != active) {
      refuse(std::string(Kind::name) + (active ? " is not active" : " is active"));
    }
    return handle;
  }

 private:
  static std::unique_ptr<Handle> blank(const Control& control, urma_context_t* ctx, Config* cfg) {
    auto handle = new_handle<Handle>(control.live<Context>(ctx, "ctx"));
    Kind::config(*handle) = given(cfg, "cfg");
    return handle;
  }

  static std::byte* option(Handle& handle, uint64_t opt, const void* value, uint32_t len) {
    const ByteSpan field = Kind::option(handle, opt);
    require(!field.empty(),
            "opt is unknown, or is about hardware queue memory, which softub lacks");
    require(value != nullptr, "buf is NULL");
    require_range("len", len, field.size(), field.size());
    return field.data();
  }
};

// The nine functions that each kind of queue has.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define SOFTUB_LIFECYCLE(name, Kind)                                                            \
  SOFTUB_EXPORT Kind::Public* urma_create_##name(urma_context_t* ctx, Kind::Config* cfg) {      \
    return Lifecycle<Kind>::create(__func__, ctx, cfg);                                         \
  }                                                                                             \
  SOFTUB_EXPORT urma_status_t urma_delete_##name(Kind::Public* q) {                             \
    return Lifecycle<Kind>::remove(__func__, q);                                                \
  }                                                                                             \
  SOFTUB_EXPORT urma_status_t urma_delete_##name##_batch(Kind::Public** qs, int count,          \
                                                         Kind::Public** bad) {                  \
    return Lifecycle<Kind>::remove_batch(__func__, qs, count, bad);                             \
  }                                                                                             \
  SOFTUB_EXPORT urma_status_t urma_alloc_##name(urma_context_t* ctx, Kind::Config* cfg,         \
                                                Kind::Public** q) {                             \
    return Lifecycle<Kind>::allocate(__func__, ctx, cfg, q);                                    \
  }                                                                                             \
  SOFTUB_EXPORT urma_status_t urma_active_##name(Kind::Public* q) {                             \
    return Lifecycle<Kind>::set_active(__func__, q, true);                                      \
  }                                                                                             \
  SOFTUB_EXPORT urma_status_t urma_deactive_##name(Kind::Public* q) {                           \
    return Lifecycle<Kind>::set_active(__func__, q, false);                                     \
  }                                                                                             \
  SOFTUB_EXPORT urma_status_t urma_free_##name(Kind::Public* q) {                               \
    return Lifecycle<Kind>::free(__func__, q);                                                  \
  }                                                                                             \
  SOFTUB_EXPORT urma_status_t urma_set_##name##_opt(Kind::Public* q, uint64_t opt, void* value, \
                                                    uint32_t len) {                             \
    return Lifecycle<Kind>::set_option(__func__, q, opt, value, len);                           \
  }                                                                                             \
  SOFTUB_EXPORT urma_status_t urma_get_##name##_opt(Kind::Public* q, uint64_t opt, void* value, \
                                                    uint32_t len) {                             \
    return Lifecycle<Kind>::get_option(__func__, q, opt, value, len);                           \
  }
// NOLINTEND(bugprone-macro-parentheses)

// The id that a queue asks for, or a fresh one for 0. Needs the device's lock.
inline std::uint32_t choose_id(Device& device, std::uint32_t wanted) {
  constexpr std::uint32_t first_user_id = 32;
  if (wanted == 0) return device.fresh_id();
  require_range("id", wanted, first_user_id, id_limit - 1);
  require(device.find_jetty(wanted) == nullptr && !device.inboxes().contains(wanted),
          "id is in use", URMA_EEXIST);
  return wanted;
}

}  // namespace softub::urma
