#include "device/device.hpp"

#include "device/jetty.hpp"

namespace softub {
namespace {

// Lower ids are well known, and higher ones do not fit in a packet.
constexpr std::uint32_t first_id = 1024;
constexpr std::uint32_t id_limit = 1U << 20;

}  // namespace

Device::Device(Eid eid, const Profile& profile, std::uint64_t seed,
               const DriverFactory& make_driver)
    : endpoint_(eid, profile, *this, seed), segments_(*this, Random(~seed).next()) {
  const Guard guard(mutex_);
  driver_ = make_driver(*this);
}

Guard Device::lock() {
  Guard guard = lock_anyway();
  check_open();
  return guard;
}

void Device::check_open() const {
  if (inherited()) {
    throw Error(Error::inherited,
                "this handle was inherited through fork() and belongs to the parent process; open "
                "a new device in the child and import tickets there");
  }
  if (closed_) throw Error(Error::closed, "the device is closed");
}

bool Device::close() {
  Guard guard = lock_anyway();
  if (!guard) return true;
  if (closed_) return memory_released_;
  closed_ = true;
  driver_->notify();
  for (const auto& [id, jetty] : jetties_) jetty->completions().fire();
  while (!jetties_.empty()) jetties_.begin()->second->close(guard);
  while (!inboxes_.empty()) remove_inbox(inboxes_.begin()->first);

  // A peer whose request has executed should hear so, even if the first answer was lost.
  const auto answered = [&] { return !endpoint_.owes_replies(); };
  const Duration timeout = endpoint_.profile.timeout;
  driver_->wait(guard, answered, driver_->now() + std::min<Duration>(timeout, 200ms));
  segments_.clear();
  memory_released_ = segments_.wait_until_unused(guard, {}, driver_->now() + timeout);
  endpoint_.close_all(driver_->now());
  driver_->stop(guard);
  return memory_released_;
}

bool Device::wait(Guard& guard, const std::function<bool()>& done, Instant deadline) {
  const bool finished = driver_->wait(guard, [&] { return closed_ || done(); }, deadline);
  check_open();
  return finished;
}

std::uint32_t Device::fresh_id() {
  do {
    last_id_ = last_id_ + 1 < id_limit ? std::max(last_id_ + 1, first_id) : first_id;
  } while (jetties_.contains(last_id_) || inboxes_.contains(last_id_));
  return last_id_;
}

void Device::add_jetty(std::uint32_t id, Jetty& jetty) {
  if (jetties_.size() >= max_queues) {
    throw Error(Error::limit, "the device already has 65,536 Jetties; close some");
  }
  if (!jetties_.emplace(id, &jetty).second) {
    throw Error(Error::in_use, "Jetty id " + std::to_string(id) + " is in use");
  }
}

bool Device::remove_jetty(Jetty& jetty) {
  const auto found = jetties_.find(jetty.id());
  if (found == jetties_.end() || found->second != &jetty) return false;
  jetties_.erase(found);
  if (jetty.runnable) runnable_.erase_if([&](const Jetty* other) { return other == &jetty; });
  if (jetty.parked) std::erase(parked_, &jetty);
  return true;
}

void Device::add_inbox(std::uint32_t id, Inbox inbox) {
  if (!inboxes_.emplace(id, std::move(inbox)).second) {
    throw Error(Error::in_use, "receive queue id " + std::to_string(id) + " is in use");
  }
}

void Device::remove_inbox(std::uint32_t id) {
  endpoint_.drop_receives(id);
  const auto node = inboxes_.extract(id);
  if (!node) return;
  node.mapped().completions->purge(id, true);
}

void Device::schedule(Jetty& jetty) {
  if (!std::exchange(jetty.runnable, true)) runnable_.push_back(&jetty);
}

void Device::park(Jetty& jetty, Instant deadline) {
  if (!std::exchange(jetty.parked, true)) parked_.push_back(&jetty);
  parked_deadline_ = earliest(parked_deadline_, deadline);
}

void Device::wake_parked() {
  parked_deadline_.reset();
  for (Jetty* jetty : std::exchange(parked_, {})) {
    jetty->parked = false;
    schedule(*jetty);
  }
}

bool Device::run_jetties(Guard& guard, Instant now) {
  if (is_due(parked_deadline_, now)) wake_parked();
  const std::uint32_t count = runnable_.size();
  for (std::uint32_t i = 0; i < count && !runnable_.empty(); ++i) {
    Jetty& jetty = *runnable_.pop_front();
    jetty.runnable = false;
    jetty.advance(guard);
  }
  return count != 0;
}

void Device::on_complete(Request& request) {
  Work& work = static_cast<Work&>(request);
  work.jetty->finish(work);
}

Response Device::take_receive(const TransactionHeader& header, std::optional<std::uint32_t> token,
                              Receive& receive) {
  const auto found = inboxes_.find(header.target_id);
  if (found == inboxes_.end()) return {Response::error, Response::aborted};
  const Response response = found->second.receives->take(token, receive);
  receive.inbox = found->first;
  return response;
}

void Device::on_receive(Receive& receive, const Arrival& arrival) {
  const Inbox& inbox = inboxes_.at(receive.inbox);
  inbox.completions->push({
      .tag = receive.tag,
      .length = arrival.length,
      .status = arrival.status,
      .opcode = arrival.opcode,
      .is_receive = true,
      .solicited = arrival.solicited,
      .local_id = receive.inbox,
      .user = inbox.user,
      .source_id = arrival.source_id,
      .source = arrival.source,
      .immediate = arrival.immediate,
  });
}

void Device::return_receive(Receive& receive) {
  inboxes_.at(receive.inbox).receives->give_back(std::move(receive));
}

}  // namespace softub
