#pragma once

#include "protocol/base/bytes.hpp"
#include "protocol/base/counters.hpp"
#include "protocol/base/random.hpp"
#include "protocol/base/time.hpp"

namespace softub {

struct Faults {
  // The chance of each, per packet sent.
  double loss = 0;
  double reorder = 0;
  double duplicate = 0;
  double corrupt = 0;
  // Every packet is late by `delay` and by a random part of `jitter`.
  Duration delay{};
  Duration jitter{};
  std::uint64_t seed = 0;

  bool any() const {
    return loss + reorder + duplicate + corrupt > 0 || delay + jitter > Duration::zero();
  }
};

// Decides what happens to each packet. A seed gives the same decisions in the same order.
class FaultInjector {
 public:
  struct Fate {
    int copies = 1;
    bool corrupt = false;
    Duration delay{};
  };

  // A reordered packet is held back for up to `reorder_delay`, so that later ones overtake it.
  FaultInjector(const Faults& faults, Duration reorder_delay)
      : faults_(faults), reorder_delay_(reorder_delay), random_(faults.seed) {}

  Fate draw(Counters& counters) {
    if (happens(faults_.loss, counters.faults_lost)) return {.copies = 0};
    Fate fate{.delay = faults_.delay + part_of(faults_.jitter)};
    if (fate.delay > Duration::zero()) ++counters.faults_delayed;
    if (happens(faults_.reorder, counters.faults_reordered)) fate.delay += part_of(reorder_delay_);
    if (happens(faults_.duplicate, counters.faults_duplicated)) fate.copies = 2;
    fate.corrupt = happens(faults_.corrupt, counters.faults_corrupted);
    return fate;
  }

  void flip_a_bit(ByteSpan frame) {
    const std::uint32_t bit = random_.below(8 * frame.size());
    frame[bit / 8] ^= std::byte{1} << (bit % 8);
  }

 private:
  bool happens(double probability, std::uint64_t& counter) {
    const bool yes = random_.chance(probability);
    counter += yes ? 1 : 0;
    return yes;
  }
  Duration part_of(Duration whole) {
    return std::chrono::duration_cast<Duration>(whole * random_.unit());
  }

  Faults faults_;
  Duration reorder_delay_;
  Random random_;
};

}  // namespace softub
