#pragma once

#include "bindings/completion.hpp"

namespace softub::python {

// A completion queue, of one Jetty or several. Each completion's `user` is its JettyHandle.
class Collector {
 public:
  Collector(const DeviceHandle& device, bool shared);
  ~Collector() { close(); }
  Collector(const Collector&) = delete;
  Collector& operator=(const Collector&) = delete;

  CompletionList poll();
  // Exactly `count` completions, or none if they do not come in time.
  CompletionList wait(std::uint32_t count, std::optional<double> seconds);
  // For a task that waits. Returns the number by which `channel` will name this queue.
  std::uintptr_t watch(std::uint32_t count, std::shared_ptr<EventChannel> channel);
  // For the program's own event loop: the one descriptor that arm() makes readable.
  int fileno();
  void arm(std::uint32_t count, bool solicited_only, std::optional<double> within);
  void close();

  // Throws if it, or its device, is closed.
  Guard lock() const;
  bool shared() const { return shared_; }
  const std::shared_ptr<CompletionQueue>& queue() const { return queue_; }

 private:
  nb::list take(std::uint32_t least, std::uint32_t most);

  std::shared_ptr<Device> device_;
  std::shared_ptr<CompletionQueue> queue_;
  std::shared_ptr<EventChannel> descriptor_;
  const bool shared_;
  bool closed_ = false;
};

}  // namespace softub::python
