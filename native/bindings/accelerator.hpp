// Buffers in an accelerator's memory, as calls take them.
#pragma once

#include "accelerator/stream_order.hpp"
#include "bindings/typed.hpp"

namespace softub::python {

// What one call has learnt of its buffers that are on accelerators.
struct Accelerated {
  void follow(const std::byte* memory, std::uintptr_t stream) {
    if (!order) order = std::make_unique<StreamOrder>();
    order->add(memory, last_stream = stream);
  }
  // Call once all the buffers are known. Null if there is nothing to wait for.
  std::unique_ptr<StreamOrder> mark() {
    if (order) order->mark();
    return order && !order->is_empty() ? std::move(order) : nullptr;
  }
  // The same, and waits for it. It lets go of the GIL, and runs signal handlers.
  void wait();

  Placements placements;
  std::unique_ptr<StreamOrder> order;
  std::uintptr_t last_stream = 0;
};

// One round of a wait that began `rounds` ago, for work that announces nothing. It needs no GIL.
void pause_for_streams(std::uint32_t rounds);

// torch.Tensor, once a call has been given one on a GPU.
extern PyTypeObject* tensor_type;

struct FoundTensor {
  ByteSpan bytes;
  std::uintptr_t stream = 0;
  // Its element type, as one number, and its shape, which lasts as long as the tensor keeps it.
  std::uint32_t element = 0;
  std::span<const std::int64_t> shape;
};
// For an object of that type, with no Python code. Empty unless it is plainly a GPU's memory.
std::optional<FoundTensor> find_tensor(PyObject* object, Placements& placements);

}  // namespace softub::python
