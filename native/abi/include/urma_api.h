// The URMA functions. Those that return urma_status_t give 0 or a positive code; those that return
// a pointer give NULL and set errno. A batch delete stops at the first failure and reports it
// through its last argument.

#ifndef SOFTUB_URMA_API_H_
#define SOFTUB_URMA_API_H_

#include "urma_types.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- Library, devices and contexts ----

// `attr` may be NULL. Calls are not counted: a second one gives URMA_EEXIST.
urma_status_t urma_init(urma_init_attr_t* attr);
urma_status_t urma_uninit(void);
urma_status_t urma_get_uasid(uint32_t* uasid);

// The array has no terminator, and the devices outlive it.
urma_device_t** urma_get_device_list(int* count);
void urma_free_device_list(urma_device_t** devices);
urma_device_t* urma_get_device_by_name(char* name);
urma_device_t* urma_get_device_by_eid(urma_eid_t eid, urma_transport_type_t type);
urma_status_t urma_query_device(urma_device_t* dev, urma_device_attr_t* attr);
urma_eid_info_t* urma_get_eid_list(urma_device_t* dev, uint32_t* count);
void urma_free_eid_list(urma_eid_info_t* eids);

urma_context_t* urma_create_context(urma_device_t* dev, uint32_t eid_index);
urma_status_t urma_set_context_opt(urma_context_t* ctx, urma_opt_name_t name, const void* value,
                                   size_t len);
urma_status_t urma_user_ctl(urma_context_t* ctx, urma_user_ctl_in_t* in, urma_user_ctl_out_t* out);
// Gives URMA_EAGAIN while any queue, segment, token id or import remains.
urma_status_t urma_delete_context(urma_context_t* ctx);

// ---- Completion queues ----

urma_jfc_t* urma_create_jfc(urma_context_t* ctx, urma_jfc_cfg_t* cfg);
urma_status_t urma_modify_jfc(urma_jfc_t* jfc, urma_jfc_attr_t* attr);
urma_status_t urma_delete_jfc(urma_jfc_t* jfc);
urma_status_t urma_delete_jfc_batch(urma_jfc_t** jfcs, int count, urma_jfc_t** bad_jfc);

urma_jfce_t* urma_create_jfce(urma_context_t* ctx);
urma_status_t urma_delete_jfce(urma_jfce_t* jfce);

// Never blocks. Returns the number of records, or a negative value.
int urma_poll_jfc(urma_jfc_t* jfc, int cr_cnt, urma_cr_t* crs);
// Arms the queue for one event.
urma_status_t urma_rearm_jfc(urma_jfc_t* jfc, bool solicited_only);
// Returns the number of queues that fired, 0 on timeout, or -1. A timeout of -1 waits forever.
int urma_wait_jfc(urma_jfce_t* jfce, uint32_t jfc_cnt, int timeout_ms, urma_jfc_t** jfcs);
// A queue cannot be deleted until its events are acknowledged.
void urma_ack_jfc(urma_jfc_t** jfcs, uint32_t* event_counts, uint32_t jfc_cnt);

// ---- Send queues ----

urma_jfs_t* urma_create_jfs(urma_context_t* ctx, urma_jfs_cfg_t* cfg);
urma_status_t urma_modify_jfs(urma_jfs_t* jfs, urma_jfs_attr_t* attr);
urma_status_t urma_query_jfs(urma_jfs_t* jfs, urma_jfs_cfg_t* cfg, urma_jfs_attr_t* attr);
urma_status_t urma_delete_jfs(urma_jfs_t* jfs);
urma_status_t urma_delete_jfs_batch(urma_jfs_t** jfss, int count, urma_jfs_t** bad_jfs);
// After the marker record, returns the requests that never started: their number, or -EINVAL.
int urma_flush_jfs(urma_jfs_t* jfs, int cr_cnt, urma_cr_t* crs);

// ---- Receive queues ----

urma_jfr_t* urma_create_jfr(urma_context_t* ctx, urma_jfr_cfg_t* cfg);
urma_status_t urma_modify_jfr(urma_jfr_t* jfr, urma_jfr_attr_t* attr);
urma_status_t urma_query_jfr(urma_jfr_t* jfr, urma_jfr_cfg_t* cfg, urma_jfr_attr_t* attr);
urma_status_t urma_delete_jfr(urma_jfr_t* jfr);
urma_status_t urma_delete_jfr_batch(urma_jfr_t** jfrs, int count, urma_jfr_t** bad_jfr);

urma_target_jetty_t* urma_import_jfr(urma_context_t* ctx, urma_rjfr_t* rjfr, urma_token_t* token);
urma_target_jetty_t* urma_import_jfr_ex(urma_context_t* ctx, urma_rjfr_t* rjfr, urma_token_t* token,
                                        urma_import_jfr_ex_cfg_t* cfg);
urma_status_t urma_unimport_jfr(urma_target_jetty_t* tjfr);

urma_status_t urma_advise_jfr(urma_jfs_t* jfs, urma_target_jetty_t* tjfr);
urma_status_t urma_advise_jfr_async(urma_jfs_t* jfs, urma_target_jetty_t* tjfr,
                                    urma_advise_async_cb_func callback, void* arg);
urma_status_t urma_unadvise_jfr(urma_jfs_t* jfs, urma_target_jetty_t* tjfr);

// ---- Jetties ----

urma_jetty_t* urma_create_jetty(urma_context_t* ctx, urma_jetty_cfg_t* cfg);
urma_status_t urma_modify_jetty(urma_jetty_t* jetty, urma_jetty_attr_t* attr);
urma_status_t urma_query_jetty(urma_jetty_t* jetty, urma_jetty_cfg_t* cfg, urma_jetty_attr_t* attr);
urma_status_t urma_delete_jetty(urma_jetty_t* jetty);
urma_status_t urma_delete_jetty_batch(urma_jetty_t** jetties, int count, urma_jetty_t** bad_jetty);
// As urma_flush_jfs.
int urma_flush_jetty(urma_jetty_t* jetty, int cr_cnt, urma_cr_t* crs);

urma_jetty_grp_t* urma_create_jetty_grp(urma_context_t* ctx, urma_jetty_grp_cfg_t* cfg);
urma_status_t urma_delete_jetty_grp(urma_jetty_grp_t* group);

// Allocates a description to send to a peer. Release it with urma_put_rjetty.
urma_status_t urma_get_rjetty(urma_jetty_t* jetty, urma_rjetty_t** rjetty, uint32_t* len);
void urma_put_rjetty(urma_rjetty_t* rjetty);

urma_target_jetty_t* urma_import_jetty(urma_context_t* ctx, urma_rjetty_t* rjetty,
                                       urma_token_t* token);
urma_target_jetty_t* urma_import_jetty_ex(urma_context_t* ctx, urma_rjetty_t* rjetty,
                                          urma_token_t* token, urma_import_jetty_ex_cfg_t* cfg);
urma_status_t urma_unimport_jetty(urma_target_jetty_t* tjetty);

// RC only. Each side binds separately.
urma_status_t urma_bind_jetty(urma_jetty_t* jetty, urma_target_jetty_t* tjetty);
urma_status_t urma_bind_jetty_ex(urma_jetty_t* jetty, urma_target_jetty_t* tjetty,
                                 urma_bind_jetty_ex_cfg_t* cfg);
urma_status_t urma_unbind_jetty(urma_jetty_t* jetty);

// RM only.
urma_status_t urma_advise_jetty(urma_jetty_t* jetty, urma_target_jetty_t* tjetty);
urma_status_t urma_unadvise_jetty(urma_jetty_t* jetty, urma_target_jetty_t* tjetty);

// ---- Queues made in two steps: alloc, set options, active; then deactive, free ----

urma_status_t urma_alloc_jfc(urma_context_t* ctx, urma_jfc_cfg_t* cfg, urma_jfc_t** jfc);
urma_status_t urma_set_jfc_opt(urma_jfc_t* jfc, uint64_t opt, void* value, uint32_t len);
urma_status_t urma_get_jfc_opt(urma_jfc_t* jfc, uint64_t opt, void* value, uint32_t len);
urma_status_t urma_active_jfc(urma_jfc_t* jfc);
urma_status_t urma_deactive_jfc(urma_jfc_t* jfc);
urma_status_t urma_free_jfc(urma_jfc_t* jfc);

urma_status_t urma_alloc_jfs(urma_context_t* ctx, urma_jfs_cfg_t* cfg, urma_jfs_t** jfs);
urma_status_t urma_set_jfs_opt(urma_jfs_t* jfs, uint64_t opt, void* value, uint32_t len);
urma_status_t urma_get_jfs_opt(urma_jfs_t* jfs, uint64_t opt, void* value, uint32_t len);
urma_status_t urma_active_jfs(urma_jfs_t* jfs);
urma_status_t urma_deactive_jfs(urma_jfs_t* jfs);
urma_status_t urma_free_jfs(urma_jfs_t* jfs);

urma_status_t urma_alloc_jfr(urma_context_t* ctx, urma_jfr_cfg_t* cfg, urma_jfr_t** jfr);
urma_status_t urma_set_jfr_opt(urma_jfr_t* jfr, uint64_t opt, void* value, uint32_t len);
urma_status_t urma_get_jfr_opt(urma_jfr_t* jfr, uint64_t opt, void* value, uint32_t len);
urma_status_t urma_active_jfr(urma_jfr_t* jfr);
urma_status_t urma_deactive_jfr(urma_jfr_t* jfr);
urma_status_t urma_free_jfr(urma_jfr_t* jfr);

urma_status_t urma_alloc_jetty(urma_context_t* ctx, urma_jetty_cfg_t* cfg, urma_jetty_t** jetty);
urma_status_t urma_set_jetty_opt(urma_jetty_t* jetty, uint64_t opt, void* value, uint32_t len);
urma_status_t urma_get_jetty_opt(urma_jetty_t* jetty, uint64_t opt, void* value, uint32_t len);
urma_status_t urma_active_jetty(urma_jetty_t* jetty);
urma_status_t urma_deactive_jetty(urma_jetty_t* jetty);
urma_status_t urma_free_jetty(urma_jetty_t* jetty);

// ---- Asynchronous import and bind ----

urma_notifier_t* urma_create_notifier(urma_context_t* ctx);
urma_status_t urma_delete_notifier(urma_notifier_t* notifier);
int urma_wait_notify(urma_notifier_t* notifier, uint32_t count, urma_notify_t* notifies,
                     int timeout);
urma_status_t urma_ack_notify(urma_context_t* ctx, uint32_t count, urma_notify_t* notifies);

urma_target_jetty_t* urma_import_jetty_async(urma_notifier_t* notifier, const urma_rjetty_t* rjetty,
                                             const urma_token_t* token, uint64_t user_ctx,
                                             int timeout);
urma_status_t urma_unimport_jetty_async(urma_target_jetty_t* tjetty);
urma_status_t urma_bind_jetty_async(urma_notifier_t* notifier, urma_jetty_t* jetty,
                                    urma_target_jetty_t* tjetty, uint64_t user_ctx, int timeout);
urma_status_t urma_unbind_jetty_async(urma_jetty_t* jetty);

// ---- Segments ----

urma_token_id_t* urma_alloc_token_id(urma_context_t* ctx);
urma_token_id_t* urma_alloc_token_id_ex(urma_context_t* ctx, urma_token_id_flag_t flag);
urma_status_t urma_free_token_id(urma_token_id_t* token_id);

urma_target_seg_t* urma_register_seg(urma_context_t* ctx, urma_seg_cfg_t* cfg);
urma_status_t urma_unregister_seg(urma_target_seg_t* tseg);

// Allocates a description to send to a peer. Release it with urma_put_seg_ctx.
urma_status_t urma_get_seg_ctx(urma_target_seg_t* tseg, urma_seg_t** seg, uint32_t* len);
void urma_put_seg_ctx(urma_seg_t* seg);

// Asks the owner nothing: a wrong token or range shows later, in a completion record.
urma_target_seg_t* urma_import_seg(urma_context_t* ctx, urma_seg_t* seg, urma_token_t* token,
                                   uint64_t addr, urma_import_seg_flag_t flag);
urma_status_t urma_unimport_seg(urma_target_seg_t* tseg);

// ---- Posting ----

// Each takes a chain in order. At the first refusal `*bad_wr` names that request, and the earlier
// ones stand. Requests and SGEs may be reused on return; data buffers only after completion, unless
// inline.
urma_status_t urma_post_jfs_wr(urma_jfs_t* jfs, urma_jfs_wr_t* wr, urma_jfs_wr_t** bad_wr);
urma_status_t urma_post_jfr_wr(urma_jfr_t* jfr, urma_jfr_wr_t* wr, urma_jfr_wr_t** bad_wr);
urma_status_t urma_post_jetty_send_wr(urma_jetty_t* jetty, urma_jfs_wr_t* wr,
                                      urma_jfs_wr_t** bad_wr);
urma_status_t urma_post_jetty_recv_wr(urma_jetty_t* jetty, urma_jfr_wr_t* wr,
                                      urma_jfr_wr_t** bad_wr);

// Short forms for one request with one buffer.
urma_status_t urma_write(urma_jfs_t* jfs, urma_target_jetty_t* tjfr, urma_target_seg_t* dst_tseg,
                         urma_target_seg_t* src_tseg, uint64_t dst, uint64_t src, uint32_t len,
                         urma_jfs_wr_flag_t flag, uint64_t user_ctx);
urma_status_t urma_read(urma_jfs_t* jfs, urma_target_jetty_t* tjfr, urma_target_seg_t* dst_tseg,
                        urma_target_seg_t* src_tseg, uint64_t dst, uint64_t src, uint32_t len,
                        urma_jfs_wr_flag_t flag, uint64_t user_ctx);
urma_status_t urma_send(urma_jfs_t* jfs, urma_target_jetty_t* tjfr, urma_target_seg_t* src_tseg,
                        uint64_t src, uint32_t len, urma_jfs_wr_flag_t flag, uint64_t user_ctx);
urma_status_t urma_recv(urma_jfr_t* jfr, urma_target_seg_t* tseg, uint64_t buffer, uint32_t len,
                        uint64_t user_ctx);

// ---- Asynchronous events ----

urma_status_t urma_get_async_event(urma_context_t* ctx, urma_async_event_t* event);
void urma_ack_async_event(urma_async_event_t* event);

// ---- Transport paths and network addresses ----

int urma_get_tpn(urma_jetty_t* jetty);
int urma_modify_tp(urma_context_t* ctx, uint32_t tpn, urma_tp_cfg_t* cfg, urma_tp_attr_t* attr,
                   urma_tp_attr_mask_t mask);
urma_status_t urma_get_tp_list(urma_context_t* ctx, urma_get_tp_cfg_t* cfg, uint32_t* count,
                               urma_tp_info_t* tps);
urma_status_t urma_set_tp_attr(const urma_context_t* ctx, const uint64_t tp_handle,
                               const uint8_t attr_cnt, const uint32_t attr_bitmap,
                               const urma_tp_attr_value_t* attr);
urma_status_t urma_get_tp_attr(const urma_context_t* ctx, const uint64_t tp_handle,
                               uint8_t* attr_cnt, uint32_t* attr_bitmap,
                               urma_tp_attr_value_t* attr);

urma_net_addr_info_t* urma_get_net_addr_list(urma_context_t* ctx, uint32_t* count);
void urma_free_net_addr_list(urma_net_addr_info_t* addrs);
urma_status_t urma_get_eid_by_ip(const urma_context_t* ctx, const urma_net_addr_t* addr,
                                 urma_eid_t* eid);
urma_status_t urma_get_ip_by_eid(const urma_context_t* ctx, const urma_eid_t* eid,
                                 urma_net_addr_t* addr);
urma_status_t urma_get_smac(const urma_context_t* ctx, uint8_t* mac);
urma_status_t urma_get_dmac(const urma_context_t* ctx, const urma_net_addr_t* addr, uint8_t* mac);

// ---- Logging ----

urma_status_t urma_register_log_func(urma_log_cb_t callback);
urma_status_t urma_register_loc_log_func(urma_loc_log_cb callback);
urma_status_t urma_unregister_log_func(void);
urma_vlog_level_t urma_log_get_level(void);
void urma_log_set_level(urma_vlog_level_t level);
const char* urma_log_get_thread_tag(void);
void urma_log_set_thread_tag(const char* tag);

#ifdef __cplusplus
}
#endif

#endif  // SOFTUB_URMA_API_H_
