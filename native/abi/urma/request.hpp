#pragma once

#include "abi/urma/handles.hpp"

namespace softub::urma {

// The queue that a work request is posted to.
struct Origin {
  const char* function;
  const Context& context;
  const urma_jfs_cfg_t& cfg;
  // The bound target, in RC.
  urma_target_jetty_t* bound;
};

// Each refuses what hardware refuses at once. What hardware would fail later is logged, and left in
// the result's status. Both need the device's lock.
void translate(const Origin& origin, const urma_jfs_wr_t& wr, Work& work);
Receive translate(const char* function, const Jfr& jfr, const urma_jfr_wr_t& wr);

}  // namespace softub::urma
