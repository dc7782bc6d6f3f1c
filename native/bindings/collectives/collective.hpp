// One call of a collective, in progress.
#pragma once

#include "bindings/collectives/program.hpp"
#include "bindings/collectives/rings.hpp"

namespace softub::python {

// Every rank opens a call by telling every other what it is, and its first data follow at once.
// Until it has heard that all agree it only sends, so a call that is refused has changed nothing.
class Collective {
 public:
  // As softub.collectives._offload numbers them. After the first three, the group can go on.
  enum class Outcome : std::uint8_t { done, mismatch, too_large, lost, late, ended, running };

  // Its caller keeps the program and the buffers in place.
  Collective(const Program& program, ByteSpan out, ByteSpan data, double timeout);

  // Works until it has an outcome, or for about `longest`. `number` counts the group's calls.
  Outcome advance(Rings& rings, std::vector<std::byte>& scratch, std::uint64_t& number,
                  Duration longest);
  // The rank that is lost, late or has ended the group.
  std::uint32_t culprit() const { return culprit_; }
  bool is_brief() const { return program_.work <= 2 * long_copy; }

 private:
  enum class Phase : std::uint8_t { unopened, agreeing, moving, draining };

  void open(Rings& rings, std::uint64_t number);
  bool is_in(const Notice& heard) const;
  bool agree(Rings& rings);
  bool move(Rings& rings);
  std::uint64_t perform(Rings& rings, const Program::Operation& operation, std::uint64_t done,
                        std::uint64_t most);
  std::byte* find(Program::Place place) const;
  bool waits_for(const Rings& rings, std::uint32_t peer) const;
  Outcome judge(Rings& rings);

  const Program& program_;
  std::array<ByteSpan, 3> areas_;
  const std::chrono::duration<double> timeout_;
  Phase phase_ = Phase::unopened;
  std::uint64_t number_ = 0;
  // What it ends with, unless some rank fails.
  Outcome verdict_ = Outcome::done;
  std::uint32_t culprit_ = 0;

  // How many of the other ranks have been heard, and the sum of the balances so far.
  std::uint32_t heard_ = 0;
  std::uint64_t balance_ = 0;
  std::size_t loop_ = 0;
  std::uint64_t repeat_ = 0;
  std::size_t step_ = 0;
  // The bytes that each operation of the step has done.
  std::vector<std::uint64_t> done_;

  std::chrono::duration<double> stalled_for_{};
  Duration since_probe_{};
};

}  // namespace softub::python
