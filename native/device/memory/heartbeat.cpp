#include "device/memory/heartbeat.hpp"

namespace softub {

Heartbeat::Heartbeat(Device& device, Options options)
    : device_(device),
      options_(std::move(options)),
      completions_(std::make_shared<CompletionQueue>(device, 1)),
      jetty_(std::make_shared<Jetty>(
          device, Jetty::Options{.id = device.fresh_id(), .depth = 1, .injectable = false},
          completions_)),
      due_(device.driver().now() + options_.interval) {
  options_.header.opcode = Opcode::compare_swap;
  completions_->listener = this;
  device.tasks().park(*this, due_);
  device.driver().doorbell(true);
}

void Heartbeat::stop(Guard& guard) {
  jetty_->close(guard);
  device_.tasks().cancel(*this);
}

std::uint64_t Heartbeat::next_word() const {
  return (options_.word & ~options_.count_mask) | ((options_.word + 1) & options_.count_mask);
}

void Heartbeat::advance(Guard& guard) {
  if (jetty_->closed() || lost_) return;
  const Instant now = device_.driver().now();
  if (Completion done; completions_->take({&done, 1}) != 0) {
    in_flight_ = false;
    due_ = now + options_.interval;
    // A beat that fails is tried again in its time, since the Home may come back within reach.
    if (done.status == Status::success && found_ == options_.word) {
      options_.word = next_word();
    } else if (done.status == Status::success) {
      lost_ = ((found_ ^ options_.word) & options_.owner_mask) != 0;
      if (lost_) return;
      // The program has changed its word, so that beat did not count.
      options_.word = found_;
      due_ = now;
    }
  }
  if (in_flight_) return;
  if (due_ <= now) {
    beat(guard);
  } else {
    device_.tasks().park(*this, due_);
  }
}

void Heartbeat::beat(Guard& guard) {
  const std::array<std::uint64_t, 2> operands{next_word(), options_.word};
  Work& work = *jetty_->prepare();
  work.target = options_.target;
  work.header = options_.header;
  work.length = sizeof found_;
  work.own = Bytes(std::as_bytes(std::span(operands)));
  work.local = Buffers(reinterpret_cast<std::byte*>(&found_), sizeof found_);
  in_flight_ = true;
  jetty_->post(work);
  jetty_->advance(guard);
}

}  // namespace softub
