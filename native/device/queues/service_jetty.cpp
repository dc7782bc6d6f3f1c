#include "device/queues/service_jetty.hpp"

namespace softub {

ServiceJetty::ServiceJetty(Device& device, std::uint32_t id, Answer answer)
    : device_(device),
      answer_(std::move(answer)),
      completions_(std::make_shared<CompletionQueue>(device, depth)),
      receives_(std::make_shared<ReceiveQueue>(
          ReceiveQueue::Options{.depth = depth, .is_public = id == ping})),
      jetty_(device, {.id = id, .depth = depth, .rnr_retries = 3, .injectable = false},
             completions_) {
  completions_->listener = this;
  device.inboxes().add(id, {receives_, completions_});
  for (std::uint32_t slot = 0; slot < depth; ++slot) offer(slot);
}

void ServiceJetty::offer(std::uint64_t slot) {
  receives_->post({Buffers(buffer(slot), max_size), slot});
}

// Each buffer is posted, waiting or being sent back, so neither queue can fill up.
void ServiceJetty::advance(Guard& guard) {
  Completion done;
  while (!jetty_.closed() && completions_->take({&done, 1}) != 0) {
    const bool is_question =
        done.is_receive && done.status == Status::success && is_send(done.opcode);
    // Answering another of its kind would never end.
    if (!is_question || done.source_id == ping || done.source_id == jetty_.id()) {
      offer(done.tag);
      continue;
    }
    waiting_.push_back({done, std::make_shared<Target>(done.source),
                        device_.driver().now() + device_.endpoint().profile.timeout});
  }
  if (jetty_.closed()) return;
  // The Jetty starts requests in order, so a stopped asker would hold up all those behind it.
  for (Question& question : std::exchange(waiting_, {})) {
    if (device_.driver().resolve(*question.asker)) {
      reply(question);
    } else if (question.due <= device_.driver().now()) {
      offer(question.arrival.tag);
    } else {
      device_.tasks().park(*this, question.due);
      waiting_.push_back(std::move(question));
    }
  }
  jetty_.advance(guard);
}

void ServiceJetty::reply(const Question& question) {
  const Completion& arrival = question.arrival;
  Work& echo = *jetty_.prepare();
  echo.target = question.asker;
  echo.header = {.opcode = arrival.opcode, .has_token = true, .target_id = arrival.source_id};
  echo.header.extra = arrival.immediate;
  echo.length = answer_(arrival.source, {buffer(arrival.tag), max_size}, arrival.length);
  echo.local = Buffers(buffer(arrival.tag), echo.length);
  echo.tag = arrival.tag;
  jetty_.post(echo);
}

}  // namespace softub
