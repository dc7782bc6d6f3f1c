#include "device/window/forwarding.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>

#include "device/error.hpp"

namespace softub {

Forwarding::Forwarding(const Layout& layout, bool has_room)
    : bytes_(layout.bytes()), count_(layout.count()), owner_(getpid()) {
  const std::uint64_t table = page_ceil(sizeof(Header) + count_ * sizeof(Place));
  const std::uint64_t size = table + (has_room ? page_ceil(bytes_.end) : 0);
  // Inaccessible until it is unlocked, so that mlockall(MCL_FUTURE) does not fill it.
  void* data = mmap(nullptr, size, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  checked(data == MAP_FAILED ? -1 : 0, "reserving addresses for a window");
  munlock(data, size);
  mprotect(data, size, PROT_READ | PROT_WRITE);
  memory_ = {static_cast<std::byte*>(data), size};
  header_ = static_cast<Header*>(data);
  places_ = reinterpret_cast<Place*>(header_ + 1);
  if (has_room) copy_ = memory_.data() + table;
}

Forwarding::~Forwarding() { munmap(memory_.data(), memory_.size()); }

void Forwarding::set(std::size_t index, const Extent& extent) {
  if (index >= count_) throw Error(Error::invalid, "the window has no such extent");
  const Extent::Copy& copy = extent.copies.at(0);
  const Eid eid = copy.target->eid;
  const Target::Segment& ticket = *copy.target->segment;
  const std::lock_guard lock(writing_);
  Place& place = places_[index];
  if (Eid{place.eid_high, place.eid_low} == eid && place.token_id == ticket.token_id &&
      place.token_value == ticket.token_value && place.address == copy.address) {
    return;
  }
  ++header_->version;
  place.eid_high = eid.high;
  place.eid_low = eid.low;
  place.token_id = ticket.token_id;
  place.token_value = ticket.token_value;
  place.address = copy.address;
  place.size = extent.size;
  ++header_->version;
}

void Forwarding::set_moving(std::size_t index, bool is_moving) {
  const std::lock_guard lock(writing_);
  if (is_moving) {
    moving_.insert(index);
  } else {
    moving_.erase(index);
  }
  header_->moves = moving_.size();
}

ByteSpan Forwarding::room() const {
  return copy_ != nullptr ? ByteSpan(copy_ + bytes_.begin, bytes_.size()) : ByteSpan();
}

void Forwarding::keep() {
  const std::lock_guard lock(writing_);
  header_->is_kept = 1;
  header_->version += 2;
}

bool Forwarding::is_changing() const {
  return (header_->moves != 0 || version() % 2 != 0) && (kill(owner_, 0) == 0 || errno != ESRCH);
}

std::optional<std::vector<Extent>> Forwarding::extents(std::uint64_t version) const {
  std::vector<Extent> found;
  for (const Place& place : std::span(places_, count_)) {
    const Target::Segment ticket{static_cast<std::uint32_t>(place.token_id),
                                 static_cast<std::uint32_t>(place.token_value), place.address};
    const auto target = std::make_shared<Target>(Eid{place.eid_high, place.eid_low}, ticket);
    found.push_back({{{target, ticket.address}}, place.size});
  }
  if (version % 2 != 0 || version != this->version()) return {};
  return found;
}

}  // namespace softub
