#pragma once

#include "device/device.hpp"
#include "device/window/layout.hpp"

namespace softub {

// Remote memory at local addresses. Any thread may call it, without the device's lock.
//
// A failure is final. No call throws for it: they all do nothing from then on, and failure() tells.
// The addresses stay usable until it is destroyed, whatever becomes of the memory behind them.
class Window {
 public:
  // Called between the steps of a long call, with no lock held. It may throw to end the call.
  using Pause = std::function<void()>;

  virtual ~Window() = default;
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  // Where the remote bytes are in the area. Ranges given to the calls below lie within that.
  Range bytes() const { return layout_.bytes(); }
  const Area& area() const { return *area_; }
  bool inherited() const { return device_->inherited(); }

  virtual void prefetch(Range range, bool writing, const Pause& pause) = 0;
  // Fails unless the range can still be reached. What was heard after a mark() counts as proof.
  virtual std::uint64_t mark() { return 0; }
  virtual void confirm(Range range, std::uint64_t mark) = 0;
  virtual std::optional<WindowFailure> failure() = 0;

  // Between these, this node changes nothing in the extent's memory, so that it can be copied, and
  // yet no store waits. The second points the extent at the copy if there is one, and sends the
  // stores after it. If `quiet`, the caller knows that there will be none.
  virtual void begin_move(std::size_t index, bool quiet) = 0;
  virtual void end_move(std::size_t index, std::optional<Extent> moved) = 0;
  // For each granule of the area, how many pages were in use since the last call.
  virtual std::vector<std::uint64_t> take_touches() = 0;

  // Puts zeroed private memory in its place, and writes nothing back.
  virtual void close() = 0;

 protected:
  Window(std::shared_ptr<Device> device, std::vector<Extent> extents)
      : device_(std::move(device)),
        layout_(std::move(extents)),
        area_(std::make_shared<Area>(layout_.bytes().end)) {}

  std::size_t granules() const { return (bytes().end - 1) / Decoder::granule + 1; }

  std::shared_ptr<Device> device_;
  Layout layout_;
  std::shared_ptr<Area> area_;
};

}  // namespace softub
