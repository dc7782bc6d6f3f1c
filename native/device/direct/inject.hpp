#pragma once

#include <sys/types.h>

#include <string>

#include "protocol/packet/packet.hpp"

namespace softub {

// Gives injection rules to the device `eid`, if process `pid` of this user has it. Returns whether
// it has, and throws if the rules are not valid or the device does not take them in time.
bool inject_into(pid_t pid, Eid eid, const std::string& rules);

}  // namespace softub
