// The link management state machine. There is no signal to equalise, so each state is left as soon
// as the far end announces that it has got as far.
#pragma once

#include <array>
#include <optional>

#include "protocol/packet/bits.hpp"

namespace softub {

class Lmsm {
 public:
  enum class State : std::uint8_t { idle, probe, discovery, config, send_null_block, active };

  // What stands in for the training patterns. Attempts are numbered, so that an end never takes
  // an answer to an earlier one for progress, and notices when the other has started again.
  struct Signal {
    static constexpr std::size_t size = 9;

    std::array<std::byte, size> encode() const {
      std::array<std::byte, size> bytes{};
      BitWriter writer(bytes.data());
      lay_out(writer, *this);
      return bytes;
    }
    static std::optional<Signal> decode(ByteView bytes) {
      Signal signal;
      BitReader reader(bytes);
      lay_out(reader, signal);
      return reader.ok() && signal.state <= State::active ? std::optional(signal) : std::nullopt;
    }

    State state = State::idle;
    std::uint32_t attempt = 0;
    std::uint32_t heard_attempt = 0;

   private:
    template <typename Cursor, typename Self>
    static void lay_out(Cursor& c, Self& self) {
      whole<1>(c, self.state);
      whole<4>(c, self.attempt);
      whole<4>(c, self.heard_attempt);
    }
  };

  explicit Lmsm(std::uint32_t first_attempt) : own_{.attempt = first_attempt} {}

  State state() const { return own_.state; }
  void assume_active() { own_.state = State::active; }

  // Begins a new attempt, in Probe or in Link_Idle.
  void restart(State state) {
    own_.state = state;
    ++own_.attempt;
    announce();
  }

  void receive(const Signal& far) {
    if (own_.state == State::idle) return;
    if (far.attempt != own_.heard_attempt) {
      if (own_.state != State::probe) restart(State::probe);
      own_.heard_attempt = far.attempt;
      announce();
    }
    while (far.heard_attempt == own_.attempt && own_.state <= far.state &&
           own_.state != State::active) {
      own_.state = static_cast<State>(static_cast<std::uint8_t>(own_.state) + 1);
      announce();
    }
  }

  void announce() { due_ = true; }
  bool has_signal() const { return due_; }
  Signal take_signal() {
    due_ = false;
    return own_;
  }

 private:
  Signal own_;
  bool due_ = false;
};

}  // namespace softub
