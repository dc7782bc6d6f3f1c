// Packets under CFG 6 that go up to software: configuration messages, register accesses and
// interrupts.
#pragma once

#include <deque>
#include <functional>

#include "protocol/packet/packet.hpp"

namespace softub {

struct Mail {
  Address cna = 0;
  Eid eid;
  TransactionHeader header;
  Bytes payload;
};

struct Mailbox {
  static constexpr std::size_t capacity = 4096;
  static constexpr std::uint32_t interrupt_size = 8;

  // If so, software answers the reads and writes under its TokenID. If not, it takes interrupts,
  // which are writes to address 0, and any other address is for the UMMU.
  bool serves = false;
  std::uint32_t token_value = 0;
  std::deque<Mail> mail;
  std::function<void()> on_arrival;
};

}  // namespace softub
