#include "protocol/transaction/send_queue.hpp"

#include "protocol/transaction/fence.hpp"

namespace softub {

void SendQueue::post(Request& request, Instant now) {
  request.queue = this;
  request.earlier = newest_;
  (newest_ != nullptr ? newest_->later : oldest_) = &request;
  newest_ = &request;
  if (unadmitted_ == nullptr) unadmitted_ = &request;
  admit(now);
}

void SendQueue::complete(Request& request, Instant now) {
  if (fetches(request.header.opcode)) --admitted_fetches_;
  unlink(request);
  if (request.local.on_accelerator()) {
    context_.staging->complete(context_, request);
  } else {
    context_.host.on_complete(request);
  }
  admit(now);
}

void SendQueue::cancel(Fence& fence) {
  while (!peers.empty()) {
    Peer& peer = *peers.back();
    if (peer.abandon_lane(id)) fence.add(peer);
  }
  if (context_.staging != nullptr && !idle()) context_.staging->wait_for_loads();
  held_.clear();
  unadmitted_ = nullptr;
  admitted_fetches_ = 0;
}

void SendQueue::flush() {
  while (oldest_ != nullptr) {
    Request& request = *oldest_;
    if (request.status == Status::success) request.status = Status::flushed;
    unlink(request);
    context_.host.on_complete(request);
  }
}

void SendQueue::admit(Instant now) {
  while (unadmitted_ != nullptr && (!unadmitted_->fence || admitted_fetches_ == 0)) {
    Request& request = *std::exchange(unadmitted_, unadmitted_->later);
    if (fetches(request.header.opcode)) ++admitted_fetches_;
    if (mode == Mode::roi && request.header.order == Order::strong) {
      held_.push_back(&request);
    } else {
      request.peer->submit(request, now);
    }
  }
  if (!held_.empty() && !follows_ordered(*held_.front())) {
    Request& request = *held_.pop_front();
    request.peer->submit(request, now);
  }
}

void SendQueue::unlink(Request& request) {
  (request.earlier != nullptr ? request.earlier->later : oldest_) = request.later;
  (request.later != nullptr ? request.later->earlier : newest_) = request.earlier;
}

bool SendQueue::follows_ordered(const Request& request) const {
  for (const Request* other = request.earlier; other != nullptr; other = other->earlier) {
    if (other->header.order != Order::none) return true;
  }
  return false;
}

}  // namespace softub
