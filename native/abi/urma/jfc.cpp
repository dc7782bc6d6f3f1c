// Completion queues and their event channels.
#include "abi/urma/lifecycle.hpp"
#include "abi/urma/records.hpp"
#include "abi/urma/timing.hpp"

namespace softub::urma {
namespace {

struct JfcKind {
  using Public = urma_jfc_t;
  using Handle = Jfc;
  using Config = urma_jfc_cfg_t;
  static constexpr const char* name = "jfc";

  static Config& config(Jfc& jfc) { return jfc.jfc_cfg; }
  static bool& active(Jfc& jfc) { return jfc.urma_jfc_opt.is_actived; }
  static void write_back(const Jfc& /*jfc*/, Config& /*cfg*/) {}

  static ByteSpan option(Jfc& jfc, std::uint64_t opt) {
    switch (opt) {
      case URMA_JFC_DEPTH:
        return bytes_of(jfc.jfc_cfg.depth);
      case URMA_JFC_CEQN:
        return bytes_of(jfc.jfc_cfg.ceqn);
      case URMA_JFC_FLAG:
        return bytes_of(jfc.jfc_cfg.flag);
      case URMA_JFC_BIND_JFCE:
        return bytes_of(jfc.jfc_cfg.jfce);
      case URMA_JFC_USER_CTX:
        return bytes_of(jfc.jfc_cfg.user_ctx);
      case URMA_JFC_ID:
        return bytes_of(jfc.jfc_id.id);
      default:
        return {};
    }
  }

  static void activate(const Control& control, Jfc& jfc) {
    Context& context = context_of(jfc);
    const Config& cfg = jfc.jfc_cfg;
    require_range("jfc_cfg.depth", cfg.depth, 1, max_jfc_depth);
    require(context.jfc_count < max_queues, "ctx already has 65,536 JFCs", URMA_ENOMEM);
    Jfce* jfce =
        cfg.jfce != nullptr ? &control.live_in<Jfce>(context, cfg.jfce, "jfc_cfg.jfce") : nullptr;

    jfc.jfc_id = {context.eid, 0, jfc.jfc_id.id != 0 ? jfc.jfc_id.id : ++context.last_jfc_id};
    jfc.queue = std::make_shared<CompletionQueue>(context.device(), cfg.depth);
    jfc.queue->identity = {jfc.jfc_id.id, static_cast<urma_jfc_t*>(&jfc), context.events};
    if (jfce != nullptr) {
      jfc.queue->channel = jfce->channel;
      ++jfce->users;
    }
    ++context.jfc_count;
  }

  static void deactivate(Control& control, Jfc& jfc) {
    const Guard guard = await_acknowledgements<Public>(
        control, jfc, jfc.jfc_cfg.flag.bs.non_blocking != 0,
        [&] { require(jfc.users == 0, "jfc is still used by a JFS, JFR or Jetty", URMA_FAIL); });
    Context& context = context_of(jfc);
    jfc.queue->close();
    jfc.queue.reset();
    if (jfc.jfc_cfg.jfce != nullptr) --static_cast<Jfce*>(jfc.jfc_cfg.jfce)->users;
    --context.jfc_count;
  }
};

// Needs the device's lock.
CompletionQueue& queue_of(const Jfc& jfc) {
  require(jfc.queue != nullptr, "jfc is not active");
  return *jfc.queue;
}

}  // namespace

SOFTUB_LIFECYCLE(jfc, JfcKind)

SOFTUB_EXPORT urma_status_t urma_modify_jfc(urma_jfc_t* pointer, urma_jfc_attr_t* attr) {
  return status_call(__func__, [&] {
    const Control control;
    Jfc& jfc = Lifecycle<JfcKind>::in_state(control, pointer, true);
    const std::uint32_t mask = given(attr, "attr").mask;
    require_range("attr->mask", mask, 1, JFC_MODERATE_COUNT | JFC_MODERATE_PERIOD);
    if ((mask & JFC_MODERATE_COUNT) != 0) jfc.moderation.moderate_count = attr->moderate_count;
    if ((mask & JFC_MODERATE_PERIOD) != 0) jfc.moderation.moderate_period = attr->moderate_period;
    const Guard guard = context_of(jfc).device().lock();
    jfc.queue->moderate(jfc.moderation.moderate_count, 1us * jfc.moderation.moderate_period);
  });
}

SOFTUB_EXPORT urma_jfce_t* urma_create_jfce(urma_context_t* ctx) {
  return pointer_call(__func__, [&] {
    const Control control;
    auto jfce = new_handle<Jfce>(control.live<Context>(ctx, "ctx"));
    jfce->channel = std::make_shared<EventChannel>();
    jfce->fd = jfce->channel->fd();
    jfce->ref.atomic_cnt = 1;
    return control.publish<urma_jfce_t>(std::move(jfce));
  });
}

SOFTUB_EXPORT urma_status_t urma_delete_jfce(urma_jfce_t* pointer) {
  return status_call(__func__, [&] {
    const Control control;
    auto& jfce = control.live<Jfce>(pointer, "jfce");
    require(jfce.users == 0, "jfce is still used by a JFC", URMA_FAIL);
    control.destroy<urma_jfce_t>(jfce);
  });
}

SOFTUB_EXPORT int urma_poll_jfc(urma_jfc_t* pointer, int cr_cnt, urma_cr_t* crs) {
  const Timed timed(UB_POLL_JFC);
  return value_call(__func__, -1, [&] {
    const auto& jfc = as<Jfc>(pointer, "jfc");
    require(crs != nullptr && cr_cnt >= 0, "cr is NULL or cr_cnt is negative");
    Guard guard = context_of(jfc).device().lock();
    CompletionQueue& queue = queue_of(jfc);
    int count = 0;
    for (Completion next; count < cr_cnt; ++count) {
      if ((count == 0 ? queue.poll(guard, {&next, 1}) : queue.take({&next, 1})) == 0) break;
      crs[count] = to_record(next);
    }
    return count;
  });
}

SOFTUB_EXPORT urma_status_t urma_rearm_jfc(urma_jfc_t* pointer, bool solicited_only) {
  const Timed timed(UB_REARM_JFC);
  return status_call(__func__, [&] {
    const auto& jfc = as<Jfc>(pointer, "jfc");
    const Guard guard = context_of(jfc).device().lock();
    queue_of(jfc).arm(1, solicited_only);
  });
}

SOFTUB_EXPORT int urma_wait_jfc(urma_jfce_t* pointer, uint32_t jfc_cnt, int timeout_ms,
                                urma_jfc_t** jfcs) {
  const Timed timed(UB_WAIT_JFC);
  // In slices, so that a thread that waits here can be cancelled, as in a real epoll_wait.
  constexpr int slice_ms = 100;
  // Kept, since programs do delete a JFCE under a thread that waits on it.
  std::shared_ptr<EventChannel> channel;
  std::shared_ptr<Device> owner;
  for (int left = timeout_ms;; left -= timeout_ms < 0 ? 0 : slice_ms) {
    const int count = value_call(__func__, -1, [&] {
      require(jfcs != nullptr && jfc_cnt != 0, "jfc is NULL or jfc_cnt is 0");
      if (!channel) {
        channel = as<Jfce>(pointer, "jfce").channel;
        owner = context_of(*pointer).entity->device;
      }
      Device& device = *owner;
      Guard guard = device.lock();
      std::uint32_t fired = 0;
      const auto collect = [&] {
        while (fired < jfc_cnt) {
          const CompletionQueue* queue = CompletionQueue::next_event(*channel);
          if (queue == nullptr) break;
          jfcs[fired] = static_cast<urma_jfc_t*>(queue->identity.user);
          ++static_cast<Jfc*>(jfcs[fired++])->events_given;
        }
        return fired != 0;
      };
      device.wait(guard, collect,
                  monotonic_now() + 1ms * (left < 0 ? slice_ms : std::min(left, slice_ms)));
      // The program may now go to sleep on the descriptor.
      if (fired == 0) device.driver().hand_over();
      return static_cast<int>(fired);
    });
    if (count != 0 || (timeout_ms >= 0 && left <= slice_ms)) return count;
    pthread_testcancel();
  }
}

SOFTUB_EXPORT void urma_ack_jfc(urma_jfc_t** jfcs, uint32_t* event_counts, uint32_t jfc_cnt) {
  const Timed timed(UB_ACK_JFC);
  status_call(__func__, [&] {
    require(jfcs != nullptr && event_counts != nullptr, "jfc or nevents is NULL");
    for (std::uint32_t i = 0; i < jfc_cnt; ++i) {
      if (jfcs[i] == nullptr) continue;
      const Guard guard = context_of(*jfcs[i]).device().lock();
      jfcs[i]->comp_events_acked += event_counts[i];
    }
  });
}

}  // namespace softub::urma
