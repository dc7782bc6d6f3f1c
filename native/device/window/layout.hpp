#pragma once

#include <string>

#include "device/memory/target.hpp"
#include "device/window/pages.hpp"
#include "protocol/decoder/decoder.hpp"

namespace softub {

// A stripe of a window, and the one or two places that hold it.
struct Extent {
  struct Copy {
    std::shared_ptr<Target> target;
    // The UBA of the extent's first byte.
    std::uint64_t address = 0;
    bool lost = false;
  };

  std::vector<Copy> copies;
  std::uint64_t size = 0;
};

// What ended a window: a request for `range` to one copy, or else whatever `message` says.
struct WindowFailure : std::exception {
  WindowFailure(Status outcome, Loss how, bool was_writing, std::uint32_t way, Range bytes)
      : status(outcome), loss(how), writing(was_writing), tpg(way), range(bytes) {}
  explicit WindowFailure(const char* text) : message(text) {}

  Status status = Status::success;
  Loss loss = Loss::none;
  bool writing = false;
  std::uint32_t tpg = 0;
  Range range;
  std::string message;
};

// Where a window's bytes are. Places in its Area are the physical addresses of a decoder, and of
// a second one for second copies. The first extent starts wherever makes the others start on
// granules, and keeps every byte's place in its 4 KiB page, whatever the size of this host's.
class Layout {
 public:
  static constexpr std::uint32_t max_copies = 2;

  // Throws Error::invalid if the decoder cannot express them.
  explicit Layout(std::vector<Extent> extents);

  // These never change, so any thread may ask.
  Range bytes() const { return {bounds_.front(), bounds_.back()}; }
  std::size_t count() const { return bounds_.size() - 1; }
  Range range_of(std::size_t index) const { return {bounds_.at(index), bounds_.at(index + 1)}; }
  std::size_t index_at(std::uint64_t at) const;

  // Empty if there is no such copy, or it is lost.
  std::optional<Decoder::Descriptor> translate(std::uint64_t at, std::uint32_t copy) const;
  // A TPG number stands for one copy of one extent.
  Extent::Copy& copy(std::uint32_t tpg) {
    return extents_[tpg / max_copies].copies[tpg % max_copies];
  }
  const Extent& extent(std::size_t index) const { return extents_.at(index); }
  // Gives up on a copy, and if its Home is gone, on all there that another stands in for. False,
  // with nothing changed, if it is its extent's last.
  bool lose(std::uint32_t tpg, bool home_is_gone);
  void check(std::size_t index, const Extent& extent) const;
  void replace(std::size_t index, Extent extent);
  // Lets go of the imports.
  void clear();

 private:
  std::vector<Extent> extents_;
  std::vector<std::uint64_t> bounds_;
  std::array<Decoder, max_copies> decoders_;
};

}  // namespace softub
