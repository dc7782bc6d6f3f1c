#pragma once

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "accelerator/accelerator.hpp"

namespace softub {

// The work on the program's streams that a request must follow, since it may still be writing or
// reading the request's buffers.
class StreamOrder {
 public:
  // How often it is worth asking has_passed().
  static constexpr std::chrono::microseconds poll_interval{50};

  void add(const std::byte* memory, std::uintptr_t stream) {
    const std::pair key(accelerator_number(memory), stream);
    if (std::ranges::find(streams_, key) == streams_.end()) streams_.push_back(key);
  }

  // It follows what those streams have been given by now.
  void mark() {
    for (const auto& [number, stream] : std::exchange(streams_, {})) {
      if (auto event = accelerator(number).mark(stream)) events_.push_back(std::move(event));
    }
  }

  bool is_empty() const { return events_.empty(); }
  bool has_passed() {
    while (!events_.empty() && events_.back()->has_passed()) events_.pop_back();
    return events_.empty();
  }

 private:
  std::vector<std::pair<std::uint32_t, std::uintptr_t>> streams_;
  std::vector<std::unique_ptr<Event>> events_;
};

}  // namespace softub
