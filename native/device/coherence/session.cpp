#include "device/coherence/session.hpp"

#include "device/queues/jetty.hpp"
#include "protocol/transaction/execution.hpp"

namespace softub {
namespace {

// A peer that dies says nothing, so it is asked: often while it owes something, and otherwise
// seldom.
constexpr Duration waiting_ping_interval = 200ms;
constexpr Duration idle_ping_interval = 10s;
constexpr Duration contention_life = 100ms;
constexpr Duration port_check_interval = 10ms;

}  // namespace

Session::Session(Device& device, Eid peer, std::uint32_t key)
    : device_(device),
      key_(key),
      target_(std::make_shared<Target>(peer)),
      completions_(std::make_shared<CompletionQueue>(device, depth)),
      jetty_(std::make_shared<Jetty>(
          device, Jetty::Options{.id = device.fresh_id(), .depth = depth, .injectable = false},
          completions_)),
      heard_(device.driver().now()) {
  completions_->listener = this;
}

void Session::join(const Target::Segment& ticket, const CoherenceQuestion& question) {
  Work& work = *jetty_->prepare();
  work.target = target_;
  work.header = {.opcode = Opcode::atomic_load,
                 .order = Order::strong,
                 .has_token = true,
                 .has_function = true,
                 .function = ask_function,
                 .token_id = ticket.token_id,
                 .token_value = ticket.token_value,
                 .address = question.span.address};
  work.length = question_width;
  work.own = Bytes(std::as_bytes(std::span(&question, 1)));
  work.local = Buffers(reinterpret_cast<std::byte*>(answer_.data()), question_width);
  jetty_->post(work);
  ++sent_;
  wake();
}

void Session::send(Bytes message) {
  ++sent_;
  if (message.size() > sizeof(Notice)) last_with_data_ = sent_;
  unacknowledged_bytes_ += message.size();
  queued_.push_back(std::move(message));
  wake();
}

void Session::wake() {
  if (!is_closed()) device_.tasks().schedule(*this);
}

void Session::wake_at(Instant when) {
  if (is_closed() || (timer_ && *timer_ <= when)) return;
  Sessions& sessions = device_.sessions();
  if (timer_) sessions.timers_.erase({*timer_, this});
  timer_ = when;
  sessions.timers_.emplace(when, this);
  device_.tasks().park(sessions, when);
}

void Session::advance(Guard& guard) {
  if (is_closed()) return;
  const std::shared_ptr<Session> kept = shared_from_this();
  const Instant now = device_.driver().now();
  const std::uint64_t before = acknowledged_;
  const bool is_well = collect();
  if (acknowledged_ != before) heard_ = now;
  if (is_well && proceed(now)) {
    keep_alive(now);
    // What it has just sent is posted here, so it need not run again for that.
    device_.tasks().unschedule(*this);
    if (may_post(now)) post_queued();
    jetty_->advance(guard);
  } else {
    close(guard);
  }
  device_.driver().notify();
}

bool Session::collect() {
  for (Completion done; completions_->take({&done, 1}) != 0;) {
    if (done.status != Status::success) {
      on_failure(done.status, done.loss);
      return false;
    }
    ++acknowledged_;
    unacknowledged_bytes_ -= done.tag;
    if (done.opcode == Opcode::atomic_load) on_joined(answer_[0]);
    if (done.opcode == Opcode::atomic_load && answer_[0] != CoherenceQuestion::joined) return false;
  }
  return true;
}

// A Jetty fails at once while its own port is down, but that is silence like any other.
bool Session::may_post(Instant now) {
  const Endpoint& endpoint = device_.endpoint();
  if (endpoint.plugged || now - heard_ >= endpoint.profile.timeout) return true;
  wake_at(now + port_check_interval);
  return false;
}

void Session::post_queued() {
  while (!queued_.empty() && jetty_->outstanding() < depth) {
    Work& work = *jetty_->prepare();
    work.target = target_;
    work.header = {.opcode = Opcode::send,
                   .order = Order::strong,
                   .has_token = true,
                   .target_id = Sessions::target_id,
                   .token_value = key_ ^ 1};
    work.own = queued_.pop_front();
    work.length = work.tag = work.own.size();
    jetty_->post(work);
  }
}

void Session::keep_alive(Instant now) {
  if (acknowledged_ != sent_) return;
  const Instant due = heard_ + (is_waiting() ? waiting_ping_interval : idle_ping_interval);
  due <= now ? ping() : wake_at(due);
}

void Session::close(Guard& guard) {
  if (is_closed()) return;
  const std::shared_ptr<Session> kept = shared_from_this();
  std::exchange(jetty_, {})->close(guard);
  completions_->close();
  queued_.clear();
  device_.tasks().cancel(*this);
  Sessions& sessions = device_.sessions();
  if (timer_) sessions.timers_.erase({*timer_, this});
  sessions.open_.erase({peer(), key_});
}

Sessions::~Sessions() { device_.tasks().cancel(*this); }

bool Sessions::has_room() const {
  return open_.size() < max_sessions && device_.jetties().size() < max_queues;
}

void Sessions::add(const std::shared_ptr<Session>& session) {
  open_[{session->peer(), session->key_}] = session;
  session->wake();
}

void Sessions::close_all(Guard& guard) {
  while (!open_.empty()) {
    const std::shared_ptr<Session> session = open_.begin()->second;
    session->on_failure(Status::flushed, Loss::none);
    session->close(guard);
  }
}

void Sessions::advance(Guard& /*guard*/) {
  const Instant now = device_.driver().now();
  while (!timers_.empty() && timers_.begin()->first <= now) {
    Session& session = *timers_.extract(timers_.begin()).value().second;
    session.timer_.reset();
    session.wake();
  }
  if (!timers_.empty()) device_.tasks().park(*this, timers_.begin()->first);
}

Response Sessions::take_receive(Eid source, std::uint32_t key, Receive& receive) {
  if (!open_.at({source, key})->listens()) return aborted;
  if (spare_.empty()) spare_.push_back(buffers_.emplace_back(max_notice_size).data());
  receive = {.local = Buffers(spare_.back(), max_notice_size), .tag = key, .inbox = inbox};
  spare_.pop_back();
  return {};
}

void Sessions::return_receive(const Receive& receive) {
  spare_.push_back(const_cast<std::byte*>(receive.local.front()));
}

bool Sessions::on_receive(const Receive& receive, const Arrival& arrival) {
  return_receive(receive);
  const auto found = open_.find({arrival.source, static_cast<std::uint32_t>(receive.tag)});
  if (found == open_.end() || !found->second->listens()) return false;
  Session& session = *found->second;
  session.heard_ = device_.driver().now();
  session.wake();
  const auto kind =
      arrival.length != 0 ? static_cast<Notice::Kind>(*receive.local.front()) : Notice::ping;
  if (kind == Notice::recall || kind == Notice::release) {
    contended_until_ = session.heard_ + contention_life;
    device_.driver().expect_relay(*contended_until_);
  }
  if (arrival.status == Status::success)
    session.on_message({receive.local.front(), arrival.length});
  return true;
}

}  // namespace softub
