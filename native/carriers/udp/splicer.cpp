#include "carriers/udp/splicer.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>

namespace softub {
namespace {

constexpr std::size_t max_rings = 4;
constexpr std::size_t ring_size = 2 * std::size_t{Splicer::max_window};
// In a huge page, a run is one piece to the kernel.
constexpr std::size_t ring_alignment = 2 << 20;
constexpr std::size_t ring_mapping_size = ring_size + ring_alignment;
// A run that starts on a page fits in the 16 that one call takes from a pipe.
constexpr std::size_t run_alignment = 4096;
constexpr int pipe_size = 64 << 10;
// A shorter run is copied in less time than two more system calls take.
constexpr std::size_t least_lent = 32 << 10;
constexpr Duration ring_sweep_period = 1s;

}  // namespace

void Splicer::Unmap::operator()(std::byte* mapping) const { munmap(mapping, ring_mapping_size); }

std::byte* Splicer::Ring::next() const {
  if (!mapping) return nullptr;
  return mapping.get() + -reinterpret_cast<std::uintptr_t>(mapping.get()) % ring_alignment + head;
}

Splicer::Ring* Splicer::find(const Channel& channel) {
  const auto found = std::ranges::find(rings_, channel, &Ring::channel);
  return found != rings_.end() ? &*found : nullptr;
}

std::byte* Splicer::room_for(const Channel& channel) {
  const Ring* ring = find(channel);
  return ring != nullptr ? ring->next() : nullptr;
}

bool Splicer::send(const Channel& channel, const UdpSocket::Run& run) {
  const std::size_t size = run.bytes.size();
  if (size < least_lent) return socket_.send(run);
  Ring* ring = find(channel);
  if (ring == nullptr && rings_.size() < max_rings) ring = &rings_.emplace_back(Ring{channel});
  if (ring == nullptr) return socket_.send(run);
  ring->used = true;

  const Way way = ring->mapping ? lend(run) : Way::unsent;
  if (way == Way::lent) {
    ring->head += size + -size % run_alignment;
    if (ring->head + UdpSocket::max_run_bytes > ring_size) {
      ring->head = 0;
      threshold_ = first_threshold;
    }
    return true;
  }
  const bool sent = way == Way::copied || socket_.send(run);
  ring->copied += size;
  if (ring->mapping || (ring->copied >= threshold_ && !provide(*ring))) {
    clear();  // the pipe may still hold a part of the run
    threshold_ *= 2;
  }
  return sent;
}

bool Splicer::provide(Ring& ring) {
  if (!pipe_in_) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) < 0) return false;
    pipe_out_ = Fd(ends[0]);
    pipe_in_ = Fd(ends[1]);
    if (fcntl(pipe_in_.get(), F_GETPIPE_SZ) < pipe_size) return false;
  }
  void* memory =
      mmap(nullptr, ring_mapping_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return false;
  ring.mapping.reset(static_cast<std::byte*>(memory));
  madvise(memory, ring_mapping_size, MADV_DONTFORK);
  madvise(memory, ring_mapping_size, MADV_HUGEPAGE);
  return true;
}

Splicer::Way Splicer::lend(const UdpSocket::Run& run) {
  const iovec pages{const_cast<std::byte*>(run.bytes.data()), run.bytes.size()};
  const ssize_t piped = vmsplice(pipe_in_.get(), &pages, 1, SPLICE_F_NONBLOCK);
  return std::cmp_equal(piped, run.bytes.size()) ? socket_.send_from(pipe_out_, run) : Way::unsent;
}

void Splicer::clear() {
  rings_.clear();
  pipe_in_ = {};
  pipe_out_ = {};
}

void Splicer::tick(Instant now) {
  if (is_due(next_sweep_, now)) {
    next_sweep_.reset();
    std::erase_if(rings_, [](const Ring& ring) { return !ring.used; });
    for (Ring& ring : rings_) ring.used = false;
    if (rings_.empty()) clear();
  }
  if (!next_sweep_ && !rings_.empty()) next_sweep_ = now + ring_sweep_period;
}

}  // namespace softub
