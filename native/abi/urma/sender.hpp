// What a JFS and the sending side of a Jetty have in common.
#pragma once

#include "abi/urma/lifecycle.hpp"

namespace softub::urma {

// Checks `cfg` and resolves its order type. Returns its completion queue.
Jfc& check_sender(const Control& control, const Context& context, urma_jfs_cfg_t& cfg);
// Needs the device's lock, like the two after it.
std::shared_ptr<Jetty> make_sender(const Context& context, const urma_jfs_cfg_t& cfg,
                                   std::uint32_t id, void* user);
void close_sender(Guard& guard, std::shared_ptr<Jetty>& sender, const urma_jfs_cfg_t& cfg);
void move_sender(Guard& guard, Jetty& sender, urma_jetty_state_t state);

ByteSpan sender_option(urma_jfs_cfg_t& cfg, std::uint64_t opt);
int flush_sender(Device& device, Jetty* sender, int cr_cnt, urma_cr_t* crs);

}  // namespace softub::urma
