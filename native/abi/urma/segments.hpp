#pragma once

#include "abi/urma/handles.hpp"

namespace softub::urma {

// Whether one registered segment holds the whole range. `hint` is the likeliest, and may be NULL or
// stale. Needs the device's lock.
bool is_registered(const Entity& entity, const urma_target_seg_t* hint, std::uint64_t address,
                   std::uint64_t length);

}  // namespace softub::urma
