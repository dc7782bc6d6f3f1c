// Copies that the calling thread starts and waits for.
#pragma once

#include <vector>

#include "accelerator/accelerator.hpp"

namespace softub {

// A stream of one accelerator, and two pinned slots. However a call ends, its copies have ended.
class Copier {
 public:
  static constexpr std::uint64_t slot_size = 1 << 20;
  static constexpr std::size_t max_copies_per_slot = 1024;
  // Does copies between a slot and the host's side, in turn. False stops the rest.
  using HostCopy = std::function<bool(std::span<const Copy>)>;

  // It borrows them from the process, which keeps as many as it has had in use at once.
  explicit Copier(Accelerator& accelerator);
  ~Copier();
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;

  // Their host memory is pinned. With `last_word_last`, the final 8 bytes land after all others.
  void copy(std::span<Copy> copies, bool last_word_last);
  // Their host memory is anything that `host` can reach. One slot fills while the other empties.
  bool upload(std::span<const Copy> copies, const HostCopy& host);
  bool download(std::span<const Copy> copies, const HostCopy& host);

  struct Resources;

 private:
  std::byte* slot(std::size_t number);

  Accelerator& accelerator_;
  std::unique_ptr<Resources> resources_;
};

// The CPU's part of an upload or download within this process.
bool copy_on_host(std::span<const Copy> copies);

// Copies in turn between any memory of this process.
void copy_anywhere(std::span<Copy> copies);

}  // namespace softub
