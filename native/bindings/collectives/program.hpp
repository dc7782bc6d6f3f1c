// One rank's part in one shape of collective, as Python has planned it.
#pragma once

#include <array>
#include <tuple>
#include <vector>

#include "protocol/transaction/reductions.hpp"

namespace softub::python {

struct Program {
  // As softub.collectives._plan numbers them.
  enum class Kind : std::uint8_t { send, receive, receive_reduce, copy, reduce, divide };
  enum Area : std::uint8_t { out, data, scratch };
  struct Place {
    std::uint8_t area = out;
    std::uint64_t offset = 0;
  };
  struct Operation {
    Kind kind = Kind::send;
    std::uint32_t peer = 0;
    Place place;
    std::uint64_t length = 0;
    // Of a copy or a reduce.
    Place source;
    // Earlier ones of its step, or -1. It starts when the first has ended, since the two share a
    // ring, and it never overtakes the second, which changes the same place.
    std::int32_t after = -1;
    std::int32_t behind = -1;
  };
  // Its operations run together, after all those of the step before.
  using Step = std::vector<Operation>;
  // Each repeat lies `stride` further into the caller's buffers, and uses the same scratch memory.
  struct Loop {
    std::uint64_t repeats = 0;
    std::uint64_t stride = 0;
    std::vector<Step> steps;
  };

  // A kind, a peer, an area, an offset, a length, and the area and offset of a source.
  using GivenOperation = std::tuple<std::uint8_t, std::uint32_t, std::uint8_t, std::uint64_t,
                                    std::uint64_t, std::uint8_t, std::uint64_t>;
  using GivenLoop =
      std::tuple<std::uint64_t, std::uint64_t, std::vector<std::vector<GivenOperation>>>;

  // `code` is a reduction's element type and function.
  Program(const std::vector<GivenLoop>& given, std::uint64_t call_digest,
          std::uint64_t split_balance, std::uint8_t code, std::uint16_t by);

  std::vector<Loop> loops;
  // Ranks agree if they have the same digest, and their balances add up to zero.
  std::uint64_t digest;
  std::uint64_t balance;
  Reduction reduction;
  // Above 1 for an average.
  std::uint16_t divisor;
  // How much of each area it uses, and how many ranks there must be.
  std::array<std::uint64_t, 3> extents{};
  std::uint32_t ranks = 0;
  // The bytes of all its operations.
  std::uint64_t work = 0;

 private:
  Step read_step(const std::vector<GivenOperation>& given, const Loop& loop);
};

}  // namespace softub::python
