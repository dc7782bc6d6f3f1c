// Posting chains of work requests.
#include "abi/urma/request.hpp"
#include "abi/urma/timing.hpp"

namespace softub::urma {
namespace {

// A full queue is routine for programs that fill it on purpose, so it neither throws nor is an
// error in the log.
urma_status_t full(const char* function, const char* field) {
  if (urma_log_get_level() >= URMA_VLOG_LEVEL_DEBUG) {
    log(URMA_VLOG_LEVEL_DEBUG, function, std::string("the queue is full; its size is ") + field);
  }
  return URMA_ENOMEM;
}

// Posts one request after another until post() gives a status.
template <typename Wr, typename Post>
urma_status_t post_chain(const char* function, Wr* wr, Wr** bad_wr, Post post) {
  urma_status_t status = URMA_SUCCESS;
  const urma_status_t refused = status_call(function, [&] {
    for (; wr != nullptr && status == URMA_SUCCESS; wr = status == URMA_SUCCESS ? wr->next : wr)
      status = post(*wr);
  });
  if (wr != nullptr) *bad_wr = wr;
  return refused != URMA_SUCCESS ? refused : status;
}

template <typename Handle, typename Public>
urma_status_t post_sends(const char* function, Public* pointer, urma_jfs_wr_t* wr,
                         urma_jfs_wr_t** bad_wr) {
  urma_status_t status = URMA_SUCCESS;
  const urma_status_t refused = status_call(function, [&] {
    const auto& handle = as<Handle>(pointer, "the queue");
    require(wr != nullptr && bad_wr != nullptr, "wr or bad_wr is NULL");
    const Context& context = context_of(handle);
    Guard guard = context.device().lock();
    Jetty& sender = given(handle.sender.get(), "an inactive queue's sender");
    const Origin origin = [&]() -> Origin {
      if constexpr (std::is_same_v<Handle, Jfs>) {
        return {function, context, handle.jfs_cfg, nullptr};
      } else {
        return {function, context, handle.jetty_cfg.jfs_cfg, handle.remote_jetty};
      }
    }();
    status = post_chain(function, wr, bad_wr, [&](const urma_jfs_wr_t& next) {
      Work* work = sender.prepare();
      if (work == nullptr) return full(function, "jfs_cfg.depth");
      translate(origin, next, *work);
      sender.post(*work);
      return URMA_SUCCESS;
    });
    sender.ring(guard);
  });
  if (refused != URMA_SUCCESS && bad_wr != nullptr) *bad_wr = wr;
  return refused != URMA_SUCCESS ? refused : status;
}

urma_status_t post_receives(const char* function, urma_jfr_t* pointer, urma_jfr_wr_t* wr,
                            urma_jfr_wr_t** bad_wr) {
  urma_status_t status = URMA_SUCCESS;
  const urma_status_t refused = status_call(function, [&] {
    const auto& jfr = as<Jfr>(pointer, "the queue");
    require(wr != nullptr && bad_wr != nullptr, "wr or bad_wr is NULL");
    Device& device = context_of(jfr).device();
    const Guard guard = device.lock();
    require(jfr.queue != nullptr, "the queue is not active");
    status = post_chain(function, wr, bad_wr, [&](const urma_jfr_wr_t& next) {
      return jfr.queue->post(translate(function, jfr, next)) ? URMA_SUCCESS
                                                             : full(function, "jfr_cfg.depth");
    });
    // What is posted to a queue in error is flushed like what was there before.
    if (jfr.queue->state == ReceiveQueue::State::error)
      device.inboxes().set_state(jfr.jfr_id.id, jfr.queue->state);
  });
  if (refused != URMA_SUCCESS && bad_wr != nullptr) *bad_wr = wr;
  return refused != URMA_SUCCESS ? refused : status;
}

urma_status_t post_one(const char* function, urma_jfs_t* jfs, urma_jfs_wr_t& wr) {
  urma_jfs_wr_t* bad = nullptr;
  return post_sends<Jfs>(function, jfs, &wr, &bad);
}

urma_status_t copy(const char* function, urma_jfs_t* jfs, urma_jfs_wr_t wr, urma_sge_t dst,
                   urma_sge_t src) {
  wr.rw = {{&src, 1}, {&dst, 1}};
  return post_one(function, jfs, wr);
}

}  // namespace

SOFTUB_EXPORT urma_status_t urma_post_jfs_wr(urma_jfs_t* jfs, urma_jfs_wr_t* wr,
                                             urma_jfs_wr_t** bad_wr) {
  const Timed timed(UB_JFS_POST_SEND);
  return post_sends<Jfs>(__func__, jfs, wr, bad_wr);
}

SOFTUB_EXPORT urma_status_t urma_post_jetty_send_wr(urma_jetty_t* jetty, urma_jfs_wr_t* wr,
                                                    urma_jfs_wr_t** bad_wr) {
  const Timed timed(UB_JETTY_POST_SEND);
  return post_sends<JettyHandle>(__func__, jetty, wr, bad_wr);
}

SOFTUB_EXPORT urma_status_t urma_post_jfr_wr(urma_jfr_t* jfr, urma_jfr_wr_t* wr,
                                             urma_jfr_wr_t** bad_wr) {
  const Timed timed(UB_POST_JFR_RECV);
  return post_receives(__func__, jfr, wr, bad_wr);
}

SOFTUB_EXPORT urma_status_t urma_post_jetty_recv_wr(urma_jetty_t* jetty, urma_jfr_wr_t* wr,
                                                    urma_jfr_wr_t** bad_wr) {
  const Timed timed(UB_JETTY_POST_RECV);
  const bool active = jetty != nullptr && jetty->urma_jetty_opt.is_actived;
  return post_receives(__func__, active ? jetty->jetty_cfg.shared.jfr : nullptr, wr, bad_wr);
}

SOFTUB_EXPORT urma_status_t urma_write(urma_jfs_t* jfs, urma_target_jetty_t* tjfr,
                                       urma_target_seg_t* dst_tseg, urma_target_seg_t* src_tseg,
                                       uint64_t dst, uint64_t src, uint32_t len,
                                       urma_jfs_wr_flag_t flag, uint64_t user_ctx) {
  return copy(__func__, jfs, {URMA_OPC_WRITE, flag, tjfr, user_ctx}, {dst, len, dst_tseg},
              {src, len, src_tseg});
}

SOFTUB_EXPORT urma_status_t urma_read(urma_jfs_t* jfs, urma_target_jetty_t* tjfr,
                                      urma_target_seg_t* dst_tseg, urma_target_seg_t* src_tseg,
                                      uint64_t dst, uint64_t src, uint32_t len,
                                      urma_jfs_wr_flag_t flag, uint64_t user_ctx) {
  return copy(__func__, jfs, {URMA_OPC_READ, flag, tjfr, user_ctx}, {dst, len, dst_tseg},
              {src, len, src_tseg});
}

SOFTUB_EXPORT urma_status_t urma_send(urma_jfs_t* jfs, urma_target_jetty_t* tjfr,
                                      urma_target_seg_t* src_tseg, uint64_t src, uint32_t len,
                                      urma_jfs_wr_flag_t flag, uint64_t user_ctx) {
  urma_sge_t sge{src, len, src_tseg};
  urma_jfs_wr_t wr{URMA_OPC_SEND, flag, tjfr, user_ctx};
  wr.send = {{&sge, 1}};
  return post_one(__func__, jfs, wr);
}

SOFTUB_EXPORT urma_status_t urma_recv(urma_jfr_t* jfr, urma_target_seg_t* tseg, uint64_t buffer,
                                      uint32_t len, uint64_t user_ctx) {
  urma_sge_t sge{buffer, len, tseg};
  urma_jfr_wr_t wr{{&sge, 1}, user_ctx};
  urma_jfr_wr_t* bad = nullptr;
  return post_receives(__func__, jfr, &wr, &bad);
}

}  // namespace softub::urma
