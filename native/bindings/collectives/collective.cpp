#include "bindings/collectives/collective.hpp"

namespace softub::python {

Collective::Collective(const Program& program, ByteSpan out, ByteSpan data, double timeout)
    : program_(program), areas_{out, data}, timeout_(timeout), balance_(program.balance) {
  if (out.size() < program.extents[Program::out] || data.size() < program.extents[Program::data]) {
    throw nb::value_error("a buffer is too short for this collective");
  }
}

Collective::Outcome Collective::advance(Rings& rings, std::vector<std::byte>& scratch,
                                        std::uint64_t& number, Duration longest) {
  const Instant until = monotonic_now() + longest;
  Rings::Seen seen = rings.refresh();
  if (phase_ == Phase::unopened) {
    if (program_.ranks > rings.size()) throw nb::value_error("the group has too few ranks");
    scratch.resize(std::max(scratch.size(), program_.extents[Program::scratch]));
    areas_[Program::scratch] = scratch;
    open(rings, ++number);
  }
  for (;; seen = rings.refresh()) {
    // The first data leave before anything is read, so that no rank waits for them.
    bool moved = phase_ != Phase::draining && move(rings);
    rings.flush();
    moved = (phase_ == Phase::agreeing && agree(rings)) || moved;
    if (phase_ == Phase::moving && loop_ == program_.loops.size()) {
      phase_ = Phase::draining;
      // Only a third rank could take this one's exit for a death.
      if (rings.size() > 2) {
        for (const std::uint32_t to : rings.others()) rings.announce(to).finished = number_;
      }
      rings.flush();
    }
    if (phase_ == Phase::draining &&
        std::ranges::none_of(rings.others(), [&](auto peer) { return waits_for(rings, peer); })) {
      return verdict_;
    }

    if (moved) {
      stalled_for_ = since_probe_ = {};
    } else if (const Outcome failure = judge(rings); failure != Outcome::running) {
      return failure;
    }
    const Duration left = until - monotonic_now();
    if (left <= Duration::zero()) return Outcome::running;
    if (moved) continue;
    seen.uses_packets = rings.uses_packets();
    const auto patience = std::min<decltype(timeout_)>(timeout_ - stalled_for_, left);
    const Duration passed = rings.await(seen, std::chrono::ceil<Duration>(patience));
    stalled_for_ += passed;
    since_probe_ += passed;
  }
}

void Collective::open(Rings& rings, std::uint64_t number) {
  number_ = number;
  phase_ = Phase::agreeing;
  const ByteView terms = areas_[Program::data].first(program_.extents[Program::data]);
  const bool too_large =
      program_.divisor > 1 && !program_.reduction.can_sum(terms, program_.divisor);
  if (too_large) verdict_ = Outcome::too_large;
  for (const std::uint32_t to : rings.others()) {
    Notice& notice = rings.announce(to);
    notice.begun = number;
    notice.openings[number % 2] = {program_.digest, program_.balance,
                                   notice.written | (too_large ? 1 : 0)};
  }
}

// A rank that has given the call up takes no part in it, even if all its data have come.
bool Collective::is_in(const Notice& heard) const {
  return heard.begun > number_ || (heard.begun == number_ && heard.ended == 0);
}

bool Collective::agree(Rings& rings) {
  const std::uint32_t before = heard_;
  for (; heard_ < rings.others().size(); ++heard_) {
    const std::uint32_t from = rings.others()[heard_];
    if (!is_in(rings.heard(from))) return heard_ != before;
    const Notice::Opening& opening = rings.heard(from).openings[number_ % 2];
    // This passes over the first data of an earlier call that was refused.
    rings.skip_to(from, opening.start);
    balance_ += opening.balance;
    if (opening.digest != program_.digest) verdict_ = Outcome::mismatch;
    if (opening.start % 2 != 0 && verdict_ == Outcome::done) verdict_ = Outcome::too_large;
  }
  if (balance_ != 0) verdict_ = Outcome::mismatch;
  if (verdict_ != Outcome::done) loop_ = program_.loops.size();
  phase_ = Phase::moving;
  return true;
}

// Gives each operation of the step a turn.
bool Collective::move(Rings& rings) {
  if (loop_ == program_.loops.size()) return false;
  const Program::Loop& loop = program_.loops[loop_];
  const Program::Step& step = loop.steps[step_];
  done_.resize(step.size());
  bool moved = false;
  bool whole = true;
  for (std::size_t index = 0; index < step.size(); ++index) {
    const Program::Operation& operation = step[index];
    std::uint64_t& done = done_[index];
    if ((operation.kind == Program::Kind::send || phase_ == Phase::moving) &&
        (operation.after < 0 || done_[operation.after] == step[operation.after].length)) {
      const std::uint64_t end = operation.behind < 0
                                    ? operation.length
                                    : std::min(operation.length, done_[operation.behind]);
      const std::uint64_t most = std::min(end - done, rings.granule());
      const std::uint64_t did = most == 0 ? 0 : perform(rings, operation, done, most);
      done += did;
      moved = moved || did != 0;
    }
    whole = whole && done == operation.length;
  }
  if (!whole) return moved;
  done_.clear();
  if (++step_ < loop.steps.size()) return true;
  step_ = 0;
  if (++repeat_ < loop.repeats) return true;
  repeat_ = 0;
  ++loop_;
  return true;
}

// Does up to `most` bytes. It stops only at the end of a line, and so of an element.
std::uint64_t Collective::perform(Rings& rings, const Program::Operation& operation,
                                  std::uint64_t done, std::uint64_t most) {
  const Reduction reduction = program_.reduction;
  std::byte* place = find(operation.place) + done;
  switch (operation.kind) {
    case Program::Kind::send:
      most = std::min(most, rings.room(operation.peer));
      if (most != 0) rings.put(operation.peer, {place, most});
      if (most >= long_copy) rings.flush(operation.peer);
      break;
    case Program::Kind::receive:
      most = std::min(most, rings.available(operation.peer));
      rings.copy_out(operation.peer, {place, most});
      break;
    case Program::Kind::receive_reduce:
      most = std::min(most, rings.available(operation.peer));
      rings.take(operation.peer, most, [&](ByteView bytes, std::uint64_t before) {
        reduction.apply(place + before, bytes.data(), bytes.size());
      });
      break;
    case Program::Kind::copy:
      if (const std::byte* source = find(operation.source) + done; source != place) {
        std::memmove(place, source, most);
      }
      break;
    case Program::Kind::reduce:
      reduction.apply(place, find(operation.source) + done, most);
      break;
    case Program::Kind::divide:
      reduction.divide({place, most}, program_.divisor);
      break;
  }
  return most;
}

std::byte* Collective::find(Program::Place place) const {
  const std::uint64_t stride = place.area == Program::scratch ? 0 : program_.loops[loop_].stride;
  return areas_[place.area].data() + repeat_ * stride + place.offset;
}

bool Collective::waits_for(const Rings& rings, std::uint32_t peer) const {
  if (phase_ == Phase::agreeing) return !is_in(rings.heard(peer));
  if (phase_ == Phase::draining) {
    // A peer that has gone is no error here: it may have finished, with its last ack lost.
    const auto& fault = rings.fault(peer);
    const bool has_gone =
        fault && (fault->status == Status::peer_lost || fault->status == Status::access_denied);
    return !rings.is_delivered(peer) && !has_gone;
  }
  for (std::size_t index = 0; index < done_.size(); ++index) {
    const Program::Operation& operation = program_.loops[loop_].steps[step_][index];
    if (operation.kind >= Program::Kind::copy || operation.peer != peer ||
        done_[index] == operation.length) {
      continue;
    }
    if (operation.kind == Program::Kind::send || rings.available(peer) == 0) return true;
  }
  return false;
}

// For a call that can do nothing more for now. It looks at every rank, so that one which is paused
// cannot hide another's death.
Collective::Outcome Collective::judge(Rings& rings) {
  const auto blames = [&](auto is_guilty) {
    const auto found = std::ranges::find_if(rings.others(), is_guilty);
    if (found != rings.others().end()) culprit_ = *found;
    return found != rings.others().end();
  };
  const auto has_ended = [&](std::uint32_t peer) {
    const Notice& heard = rings.heard(peer);
    return heard.ended != 0 && (phase_ != Phase::draining || heard.begun <= number_);
  };
  const auto is_lost = [&](std::uint32_t peer) {
    return rings.fault(peer) && (waits_for(rings, peer) || rings.heard(peer).finished < number_);
  };
  if (blames(has_ended)) return Outcome::ended;
  if (blames(is_lost)) return Outcome::lost;
  if (stalled_for_ >= timeout_ && blames([&](auto peer) { return waits_for(rings, peer); })) {
    return Outcome::late;
  }
  if (since_probe_ >= Rings::tick) {
    since_probe_ = {};
    for (const std::uint32_t peer : rings.others()) rings.probe(peer);
  }
  return Outcome::running;
}

}  // namespace softub::python
