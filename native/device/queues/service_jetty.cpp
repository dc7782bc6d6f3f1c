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

// Each buffer is either posted, or being sent back, so neither queue can fill up.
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
    Work& echo = *jetty_.prepare();
    echo.target = std::make_shared<Target>(done.source);
    echo.header = {.opcode = done.opcode, .has_token = true, .target_id = done.source_id};
    echo.header.extra = done.immediate;
    echo.length = answer_(done.source, {buffer(done.tag), max_size}, done.length);
    echo.local = Buffers(buffer(done.tag), echo.length);
    echo.tag = done.tag;
    jetty_.post(echo);
  }
  jetty_.advance(guard);
}

}  // namespace softub
