// What a Python Completion's opcode can be, beyond a request's.
#pragma once

namespace softub::python {

// Added to the opcode in the completion of a receive.
inline constexpr int received_flag = 0x80;
// In its place, in the completion that marks the end of a Jetty's started requests.
inline constexpr int marker_opcode = 0x40;

}  // namespace softub::python
