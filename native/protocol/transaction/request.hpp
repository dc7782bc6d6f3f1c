#pragma once

#include "protocol/transaction/buffers.hpp"
#include "protocol/transport/setup.hpp"

namespace softub {

// How a request or a receive ended, numbered as URMA numbers it.
enum class Status : std::uint8_t {
  success = 0,
  unsupported_opcode = 1,
  local_length = 2,
  local_operation = 3,
  local_access = 4,
  response_length = 5,
  remote_unsupported = 6,
  remote_operation = 7,
  access_denied = 8,
  peer_lost = 9,
  receiver_not_ready = 10,
  flushed = 11,
  suspend_done = 12,
  flush_done = 13,
  unhandled = 14,
  local_poison = 15,
  remote_poison = 16,
};

enum class Mode : std::uint8_t { roi, rot, rol, uno };

// A Send is never sliced.
inline constexpr std::uint32_t max_send_size = 64 * 1024;
// A read this short is copied when it executes. A longer one is read as its packets leave.
inline constexpr std::uint32_t snapshot_size = 64;

struct Peer;
class SendQueue;

// One transaction. Its poster keeps it, its peer and its buffers alive until it completes or its
// queue is cancelled.
struct Request {
  // Whether it changes something at its target.
  bool has_effect() const {
    return !is_harmless && header.opcode != Opcode::read &&
           (header.opcode != Opcode::write || length != 0);
  }

  Peer* peer = nullptr;
  // The opcode, order, target and tokens. The rest is filled in per segment.
  TransactionHeader header;
  // The bytes to write, send or read, or the width of an atomic.
  std::uint64_t length = 0;
  Buffers local;
  // If not empty, the payload: an atomic's operands, a mask and its data, or inline data.
  Bytes own;
  bool fence = false;
  // It may still run after it has been reported as failed.
  bool is_harmless = false;

  // A failure to load its payload is found while that is sent.
  mutable Status status = Status::success;
  Loss loss = Loss::none;

  // Progress, which belongs to the transaction layer.
  SendQueue* queue = nullptr;
  Request* earlier = nullptr;
  Request* later = nullptr;
  std::uint64_t issued = 0;
  std::uint32_t unanswered = 0;
  bool started = false;
  bool fully_issued = false;
  Order order_on_wire = Order::none;
  // Where Staging has loaded each unit of `local`.
  mutable std::vector<std::uint64_t> staged;
};

// A posted receive.
struct Receive {
  Buffers local;
  std::uint64_t tag = 0;
  // The id of the Jetty or receive queue that took it for a message.
  std::uint32_t inbox = 0;
  // What it fails with if a message comes, because its buffer may not be used.
  Status fault = Status::success;
  // The message that it was taken for also revokes a token.
  bool invalidates = false;
};

// What consumed a receive.
struct Arrival {
  Status status = Status::success;
  Opcode opcode = Opcode::send;
  bool solicited = false;
  std::uint32_t length = 0;
  std::uint64_t immediate = 0;
  Eid source;
  std::uint32_t source_id = 0;
};

}  // namespace softub
