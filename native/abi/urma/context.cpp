// Contexts and their asynchronous events.
#include <fcntl.h>
#include <poll.h>

#include "abi/urma/handles.hpp"
#include "device/config/text.hpp"
#include "softub_urma.h"
#include "urma_provider.h"

namespace softub::urma {
namespace {

// Programs only test slots of this table, to learn what the device can do.
urma_ops_t* operations() {
  static urma_ops_t table = [] {
    urma_ops_t ops{.name = "softub"};
    ops.import_jetty_ex = urma_import_jetty_ex;
    ops.import_jfr_ex = urma_import_jfr_ex;
    ops.bind_jetty_ex = urma_bind_jetty_ex;
    return ops;
  }();
  return &table;
}

// Calls visit() with the handle that the event is about, if it is about one.
template <typename Visitor>
void with_element(const urma_async_event_t& event, Visitor visit) {
  const auto& element = event.element;
  switch (event.event_type) {
    case URMA_EVENT_JFC_ERR:
      visit(as<Jfc>(element.jfc, "element.jfc"));
      break;
    case URMA_EVENT_JFS_ERR:
      visit(as<Jfs>(element.jfs, "element.jfs"));
      break;
    case URMA_EVENT_JFR_ERR:
    case URMA_EVENT_JFR_LIMIT:
      visit(as<Jfr>(element.jfr, "element.jfr"));
      break;
    case URMA_EVENT_JETTY_ERR:
    case URMA_EVENT_JETTY_LIMIT:
      visit(as<JettyHandle>(element.jetty, "element.jetty"));
      break;
    case URMA_EVENT_JETTY_GRP_ERR:
      visit(as<Group>(element.jetty_grp, "element.jetty_grp"));
      break;
    default:
      break;
  }
}

bool take_event(Context& context, urma_async_event_t& event) {
  const Guard guard = context.device().lock();
  const std::optional<AsyncEvent> next = context.events->pop();
  if (!next) return false;
  event = {.urma_ctx = &context, .event_type = static_cast<urma_async_event_type_t>(next->type)};
  // All the pointers of the union share one place.
  event.element.jfc = static_cast<urma_jfc_t*>(untagged(next->user));
  if (next->type == EventType::eid_change) event.element.eid_idx = context.eid_index;
  with_element(event, [](auto& handle) { ++handle.async_events_given; });
  return true;
}

}  // namespace

SOFTUB_EXPORT urma_context_t* urma_create_context(urma_device_t* dev, uint32_t eid_index) {
  return pointer_call(__func__, [&] {
    const Control control;
    auto context = std::make_unique<Context>();
    context->entity = entity_of(control, dev, eid_index);
    context->events = std::make_shared<AsyncEvents>();
    context->dev = dev;
    context->ops = operations();
    context->dev_fd = -1;
    context->async_fd = context->events->fd();
    context->eid = to_urma(context->device().endpoint().eid);
    context->eid_index = eid_index;
    context->ref.atomic_cnt = 1;
    // It blocks, like the real one, until the program says otherwise.
    checked(fcntl(context->async_fd, F_SETFL, 0), "setting up async_fd");
    {
      const Guard guard = context->device().lock();
      context->device().subscribe(context->events);
    }
    return control.publish<urma_context_t>(std::move(context));
  });
}

SOFTUB_EXPORT urma_status_t urma_delete_context(urma_context_t* ctx) {
  return status_call(__func__, [&] {
    const Control control;
    auto& context = control.live<Context>(ctx, "ctx");
    if (context.children != 0) {
      refuse("ctx still has " + std::to_string(context.children) +
                 " queues, segments, token ids or imports",
             URMA_EAGAIN);
    }
    control.destroy<urma_context_t>(context);
  });
}

SOFTUB_EXPORT urma_status_t urma_set_context_opt(urma_context_t* ctx, urma_opt_name_t name,
                                                 const void* value, size_t len) {
  return status_call(__func__, [&] {
    const Control control;
    auto& context = control.live<Context>(ctx, "ctx");
    require(name == URMA_OPT_AGGR_MODE, "opt_name is unknown");
    require(value != nullptr && len == sizeof context.aggr_mode, "opt_value or opt_len is wrong");
    std::uint32_t mode = 0;
    std::memcpy(&mode, value, len);
    require(mode == URMA_AGGR_MODE_STANDALONE, "only a bonding device has other aggregation modes");
  });
}

SOFTUB_EXPORT urma_status_t urma_user_ctl(urma_context_t* ctx, urma_user_ctl_in_t* in,
                                          urma_user_ctl_out_t* /*out*/) {
  return status_call(__func__, [&] {
    const Control control;
    Device& device = control.live<Context>(ctx, "ctx").device();
    require(given(in, "in").opcode == SOFTUB_USER_CTL_INJECT,
            "in->opcode is not one that softub has");
    const char* text = &given(reinterpret_cast<const char*>(in->addr), "in->addr");
    read_setting("inject", {text, strnlen(text, in->len)}, [&](const std::string& rules) {
      const Guard guard = device.lock();
      device.injector().add(parse_injection(rules));
    });
  });
}

SOFTUB_EXPORT urma_status_t urma_get_async_event(urma_context_t* ctx, urma_async_event_t* event) {
  // The wait is outside status_call, since a thread may be cancelled in it. The context may be
  // deleted meanwhile, so its descriptor is kept open and the handle checked each time.
  std::shared_ptr<AsyncEvents> events;
  while (true) {
    bool taken = false;
    const urma_status_t status = status_call(__func__, [&] {
      const Control control;
      auto& context = control.live<Context>(ctx, "ctx");
      events = context.events;
      taken = take_event(context, given(event, "event"));
    });
    if (taken || status != URMA_SUCCESS) return status;
    if ((fcntl(events->fd(), F_GETFL) & O_NONBLOCK) != 0) {
      errno = EAGAIN;
      return URMA_FAIL;
    }
    pollfd readable{events->fd(), POLLIN, 0};
    if (poll(&readable, 1, -1) < 0) return URMA_FAIL;
  }
}

SOFTUB_EXPORT void urma_ack_async_event(urma_async_event_t* event) {
  status_call(__func__, [&] {
    with_element(given(event, "event"), [](auto& handle) {
      Device& device = context_of(handle).device();
      const Guard guard = device.lock();
      ++handle.async_events_acked;
    });
  });
}

}  // namespace softub::urma
