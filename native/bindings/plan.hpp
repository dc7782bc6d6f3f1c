// What the executor runs. Python builds a plan in one pass, and reshapes it with whole-plan calls.
#pragma once

#include <vector>

#include "bindings/common.hpp"

namespace softub::python {

// Reads, writes or atomics, all with one opcode. It is used by one thread at a time.
struct Plan {
  struct Piece {
    // For an atomic: its two operands and then room for the old value, each of `length` bytes. For
    // a question: that, and room for its answer.
    std::byte* local = nullptr;
    std::uint64_t offset = 0;
    std::uint64_t length = 0;
    // The segment, by a number that is bound to an import only when the plan runs.
    std::uint32_t target = 0;
    // The position in the caller's list that it came from.
    std::uint32_t index = 0;
  };

  // From at most `limit` pairs of an offset and data, which is a buffer or a list of them.
  static Plan of_pairs(Opcode opcode, nb::handle pairs, std::size_t limit);

  // One with the same operation and buffers, and no pieces.
  Plan blank() const { return {opcode, function, pins, after_streams}; }
  bool is_question() const { return opcode == Opcode::atomic_load && function == ask_function; }
  // How many times its `length` a piece has at `local`.
  std::size_t parts() const { return is_question() ? 2 : is_atomic(opcode) ? 3 : 1; }
  // The values that a field of its pieces takes, in ascending order.
  std::vector<std::uint32_t> distinct(std::uint32_t Piece::* field) const;

  Opcode opcode = Opcode::write;
  // See AtomicFunction.
  std::uint8_t function = 0;
  // Keeps the local buffers in place. Null if the caller vouches for raw addresses.
  std::shared_ptr<std::vector<Pin>> pins;
  // It starts only after this, if some are on accelerators.
  std::shared_ptr<StreamOrder> after_streams;
  std::vector<Piece> pieces;
  // See Request::is_harmless.
  bool is_harmless = false;
};

}  // namespace softub::python
