// Makes the updates that no one CPU instruction can do, which are wide atomics and reductions,
// atomic with the others. The devices of a process take turns under one lock. Direct users hold no
// lock, since they may be stopped: a bit in their lease's word tells them to send their atomics to
// the Home, where the next such atomic clears it again.
#pragma once

#include "protocol/transaction/atomics.hpp"
#include "protocol/transaction/reductions.hpp"

namespace softub::atomic_gate {

// A direct user may do CPU atomics on `memory`, which is a whole mapping, under this lease.
void add_lease(ByteView memory, std::atomic<std::uint32_t>& word);
void remove_lease(std::atomic<std::uint32_t>& word);

// As Host::run_atomic and Host::run_reduction.
bool run_atomic(Opcode opcode, AtomicFunction function, ByteSpan memory, const std::byte* operands,
                std::byte* old);
void run_reduction(Reduction reduction, const Buffers& memory, Payload from);

}  // namespace softub::atomic_gate
