#include "device/window/follower.hpp"

namespace softub {

Follower::Follower(std::shared_ptr<Device> device, std::vector<Part> parts,
                   std::vector<ForwardedPart> forwarded, const Extent::Copy& target,
                   const std::optional<Extent::Copy>& source)
    : device_(std::move(device)),
      parts_(std::move(parts)),
      forwarded_(std::move(forwarded)),
      has_source_(source),
      is_told_to_leave_(!source) {
  for (const Part& part : parts_) part.window->check_move(part.index, part.successor);
  watches_.push_back({target});
  if (source) watches_.push_back({*source});
  thread_ = start_thread("softub-follower", [this] { run(); });
}

bool Follower::finish(bool is_committed) {
  decide(is_committed ? MoveSignal::committed : MoveSignal::called_off);
  if (thread_.joinable()) thread_.join();
  return verdict_ == MoveSignal::committed;
}

void Follower::decide(MoveSignal::Phase verdict) {
  MoveSignal::Phase none = MoveSignal::prepared;
  verdict_.compare_exchange_strong(none, verdict);
}

void Follower::run() {
  const auto wait = [&] {
    poll();
    std::this_thread::sleep_for(std::clamp<Duration>((monotonic_now() - begun_) / 32, 100us, 20ms));
  };
  try {
    try {
      while (!is_told_to_leave_) wait();
      for (const Part& part : parts_) part.window->begin_move(part.index, [&] { poll(); });
      has_left_ = true;
      owes_answer_ = has_source_;
      for (;;) wait();
    } catch (const Decided&) {
      const bool is_committed = verdict_ == MoveSignal::committed;
      for (const ForwardedPart& part : forwarded_) {
        if (is_committed) part.forwarding->set(part.index, part.successor);
      }
      if (is_committed && !has_left_) throw std::runtime_error("its memory has moved without it");
      for (const Part& part : parts_) {
        part.window->end_move(part.index,
                              is_committed ? std::optional(part.successor) : std::nullopt);
      }
    }
  } catch (const std::exception& error) {
    for (const Part& part : parts_) part.window->abort(error.what());
  }
  for (const ForwardedPart& part : forwarded_) part.forwarding->set_moving(part.index, false);
  has_left_ = true;
  close_watches();
}

void Follower::poll() {
  Guard guard = device_->lock();
  for (Watch& watch : watches_) poll(guard, watch);
  device_->driver().hand_over();
  const auto has_failed = [](const Watch& watch) { return watch.failure.has_value(); };
  if (verdict_ == MoveSignal::prepared && std::ranges::all_of(watches_, has_failed)) {
    // If the target has ended, the bytes are at the source or nowhere. Its silence proves nothing.
    const Completion& failure = *watches_.front().failure;
    if (failure.status != Status::peer_lost || failure.loss == Loss::silent) {
      throw std::runtime_error("its memory was moving, and neither Home says where it is");
    }
    decide(MoveSignal::called_off);
  }
  if (verdict_ != MoveSignal::prepared) throw Decided();
}

void Follower::poll(Guard& guard, Watch& watch) {
  if (watch.failure) return;
  if (!watch.jetty) {
    watch.completions = std::make_shared<CompletionQueue>(*device_, 1);
    watch.jetty = std::make_shared<Jetty>(
        *device_, Jetty::Options{.id = device_->fresh_id(), .depth = 1, .injectable = false},
        watch.completions);
  } else if (Completion done; watch.completions->take({&done, 1}) == 0) {
    return;
  } else if (done.status != Status::success) {
    watch.failure = done;
    return;
  }
  if (watch.signal.phase == MoveSignal::copying) is_told_to_leave_ = true;
  if (watch.signal.phase > MoveSignal::copying) return decide(watch.signal.phase);

  const bool answers = &watch == &watches_.back() && std::exchange(owes_answer_, false);
  const Target::Segment& ticket = *watch.place.target->segment;
  const std::size_t offset = answers ? offsetof(MoveSignal, has_left) : offsetof(MoveSignal, phase);
  watch.signal.has_left = 1;
  Work& work = *watch.jetty->prepare();
  work.target = watch.place.target;
  work.header = {.opcode = answers ? Opcode::write : Opcode::read,
                 .has_token = true,
                 .token_id = ticket.token_id,
                 .token_value = ticket.token_value,
                 .address = watch.place.address + offset};
  work.length = 1;
  work.local = Buffers(reinterpret_cast<std::byte*>(&watch.signal) + offset, 1);
  watch.jetty->post(work);
  watch.jetty->ring(guard);
  device_->driver().doorbell(true);
}

// It waits for no fence: an answer that lands late does no harm.
void Follower::close_watches() {
  Guard guard = device_->lock_anyway();
  for (Watch& watch : watches_) {
    if (watch.jetty) watch.jetty->close(guard);
    if (watch.completions) watch.completions->close();
  }
  watches_.clear();
}

}  // namespace softub
