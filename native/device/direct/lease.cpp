#include "device/direct/lease.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <system_error>

#include "device/direct/dma_run.hpp"
#include "device/direct/stream_copy.hpp"
#include "protocol/transaction/reductions.hpp"

namespace softub {
namespace {

// From here on, a copy would only sweep the cache.
constexpr std::uint64_t stream_from = 16 << 20;
constexpr std::uint64_t prefault_block = 256 << 10;
// A write with extra data is copied up to a last piece, which goes as a packet and carries it.
constexpr std::uint64_t split_extra_from = 32 << 10;

#if defined(__x86_64__)
constexpr bool stores_stay_in_order = true;
#else
constexpr bool stores_stay_in_order = false;
#endif

std::uint64_t direct_length(const Request& request) {
  const Opcode op = request.header.opcode;
  if (op != Opcode::write_immediate && !has_notify(op)) return request.length;
  return request.length < split_extra_from ? 0 : request.length - 1;
}

const StallGuard::Word& stall_word_of(const UserLink& link) {
  static const StallGuard::Word none{};
  const std::byte* word = link.stall_guard.data();
  return word != nullptr ? *reinterpret_cast<const StallGuard::Word*>(word) : none;
}

}  // namespace

Lease::Lease(std::shared_ptr<UserLink> link, std::uint32_t slot)
    : word_(link->memory().leases[slot]),
      beacon_(*reinterpret_cast<const Beacon*>(link->beacon.data())),
      home_stall_(stall_word_of(*link)),
      link_(std::move(link)),
      slot_(slot) {}

void Lease::begin(const LinkMessage& attached, const Fd& file) {
  answered_ = true;
  base_ = attached.address;
  size_ = attached.size;
  rights_ = attached.rights;
  if (on_accelerator(base_)) return begin_on_accelerator(file);
  if (!file) return;
  struct stat status{};
  reaches_end_ = fstat(file.get(), &status) == 0 &&
                 std::cmp_equal(status.st_size, attached.file_offset + size_);
  try {
    const bool writable = (rights_ & (may_write | may_atomic)) != 0;
    mapping_ = std::make_shared<Mapping>(file, attached.file_offset + size_, writable);
    prefaulted_ = std::make_unique<std::atomic<bool>[]>(mapping_->size() / prefault_block + 1);
    pinned_ = std::make_shared<PinnedMemory>(
        mapping_, ByteSpan(mapping_->data() + attached.file_offset, size_), writable);
    memory_ = mapping_->data() + attached.file_offset;
  } catch (const std::system_error&) {
    mapping_ = {};  // no address space left: the other two ways still work
  }
}

const char* Lease::describe() const {
  if (on_accelerator(base_)) return describe_accelerator();
  if (mapped() && pinned_->has_failed) {
    return "same host and user; the segment is mapped into this process, but cannot be pinned, so "
           "GPU buffers are staged";
  }
  if (mapped()) return "same host and user; the segment is mapped into this process";
  if (rights_ == 0) return "same host and user, but the Home does not accept this ticket";
  return link_->crosses ? "same host and user; reads and writes use process_vm_readv and "
                          "process_vm_writev, and atomics a shared-memory ring"
                        : "same host and user; process_vm_writev cannot reach the Home, so bytes "
                          "move as packets on a shared-memory ring";
}

bool Lease::covers_pages(std::uint64_t address, std::uint64_t size, std::uint64_t page_size) const {
  const std::uint64_t before = address % page_size;
  const std::uint64_t after = -(address + size) % page_size;
  return covers(address - before, before + size + (reaches_end_ ? 0 : after), may_read);
}

bool Lease::enter() {
  const std::uint32_t before = word_.fetch_add(1, std::memory_order_acquire);
  if ((before & LinkMemory::refused) == 0 && home_is_alive()) return true;
  leave();
  return false;
}

// The Home ends a lease and then waits for its count to fall, so nothing is touched after that.
template <bool is_atomic, typename Action>
Lease::Outcome Lease::while_granted(Action action) {
  constexpr std::uint32_t stops = LinkMemory::refused | (is_atomic ? LinkMemory::gate_closed : 0);
  constexpr std::uint32_t count = is_atomic ? LinkMemory::one_atomic : 1;
  if ((word_.load(std::memory_order_relaxed) & stops) != 0) return Outcome::use_packets;
  const bool granted = (word_.fetch_add(count, std::memory_order_acquire) & stops) == 0;
  const Outcome outcome =
      granted && beacon_.lit() && !home_stall_.is_stalled() ? action() : Outcome::use_packets;
  word_.fetch_sub(count, std::memory_order_release);
  return outcome;
}

[[gnu::always_inline]] inline void Lease::store(std::uint64_t address, const std::byte* data,
                                                std::uint64_t size, bool stream) {
  if (size >= prefault_block) prefault(address, size, true);
  std::byte* to = find(address);
  const std::uint64_t body = stream && size > 8 ? size - 8 : 0;
  if (body != 0) stream_copy(to, data, body);
  copy_last_byte_last(to + body, data + body, size - body);
}

[[gnu::always_inline]] inline void Lease::load(std::uint64_t address, std::byte* data,
                                               std::uint64_t size, bool stream) {
  if (size >= prefault_block) prefault(address, size, false);
  if (size == 0) return;
  if (stream) {
    stream_copy(data, find(address), size);
  } else {
    std::memmove(data, find(address), size);
  }
}

Lease::Outcome Lease::write(std::uint64_t address, const std::byte* data, std::uint64_t size,
                            bool stream) {
  if (!covers(address, size, may_write)) return Outcome::use_packets;
  return while_granted([&] {
    if (!mapped()) return cross(true, address, const_cast<std::byte*>(data), size);
    store(address, data, size, stream);
    return Outcome::done;
  });
}

Lease::Outcome Lease::read(std::uint64_t address, std::byte* data, std::uint64_t size,
                           bool stream) {
  if (!covers(address, size, may_read)) return Outcome::use_packets;
  return while_granted([&] {
    if (!mapped()) return cross(false, address, data, size);
    load(address, data, size, stream);
    return Outcome::done;
  });
}

Lease::Outcome Lease::read_reduce(const Request& request, std::uint32_t size) {
  const std::uint64_t address = request.header.address + request.issued;
  return while_granted([&] {
    if (size >= prefault_block) prefault(address, size, false);
    Reduction::of(request.header).apply(request.local, request.issued, {find(address), size});
    return Outcome::done;
  });
}

bool Lease::copy_many(bool writing, std::span<const Piece> pieces, std::uint64_t total) {
  for (const Piece& piece : pieces) {
    if (!covers(piece.address, piece.size, writing ? may_write : may_read)) return false;
  }
  const auto copy_all = [&] {
    if (!mapped()) return cross_many(writing, pieces);
    const bool stream = total >= stream_from;
    for (const auto& [local, address, size] : pieces) {
      writing ? store(address, local, size, stream) : load(address, local, size, stream);
    }
    return Outcome::done;
  };
  return while_granted(copy_all) == Outcome::done;
}

Lease::Outcome Lease::cross_many(bool writing, std::span<const Piece> copies) {
  if (!link_->crosses.load(std::memory_order_relaxed)) return Outcome::use_packets;
  // The kernel pins pages anew for each remote piece, and is quicker with one local one.
  struct Joined {
    void append(std::uintptr_t start, std::size_t length) {
      if (count != 0 && start == end) {
        pieces[count - 1].iov_len += length;
      } else {
        pieces[count++] = {reinterpret_cast<void*>(start), length};
      }
      end = start + length;
    }

    std::array<iovec, max_copies> pieces;
    std::size_t count = 0;
    std::uintptr_t end = 0;
  };
  Joined local;
  Joined remote;
  std::uint64_t size = 0;
  for (const Piece& copy : copies) {
    local.append(reinterpret_cast<std::uintptr_t>(copy.local), copy.size);
    remote.append(copy.address, copy.size);
    size += copy.size;
  }
  const ssize_t moved = (writing ? process_vm_writev : process_vm_readv)(
      link_->pid, local.pieces.data(), local.count, remote.pieces.data(), remote.count, 0);
  return std::cmp_equal(moved, size) ? Outcome::done : Outcome::use_packets;
}

Lease::Outcome Lease::atomic(Opcode opcode, AtomicFunction function, std::uint64_t address,
                             std::uint32_t width, const std::byte* operands, std::byte* old) {
  if (!mapped() || width > 8 || !is_valid_atomic(address, width) ||
      !covers(address, width, may_atomic)) {
    return Outcome::use_packets;
  }
  return while_granted<true>([&] {
    execute_atomic(opcode, function, {memory_ + (address - base_), width}, operands, old);
    return Outcome::done;
  });
}

void Lease::prefault_around(std::uint64_t address, std::uint64_t size) {
  if (!mapped() || !covers(address, size, may_write)) return;
  const std::uint64_t start = (address - base_) / prefault_block * prefault_block;
  const std::uint64_t end = (address - base_ + size + prefault_block - 1) / prefault_block;
  prefault(base_ + start, std::min(end * prefault_block, size_) - start, true);
}

void Lease::prefault(std::uint64_t address, std::uint64_t size, bool writing) {
  const std::uint64_t start = memory_ - mapping_->data() + (address - base_);
  for (std::uint64_t block = start / prefault_block; (block + 1) * prefault_block <= start + size;
       ++block) {
    if (prefaulted_[block].load(std::memory_order_relaxed)) continue;
    prefaulted_[block].store(true, std::memory_order_relaxed);
    populate(mapping_->data() + block * prefault_block, prefault_block, writing);
  }
}

Lease::Outcome Lease::cross(bool writing, std::uint64_t address, std::byte* data,
                            std::uint64_t size) {
  if (!link_->crosses.load(std::memory_order_relaxed)) return Outcome::use_packets;
  const auto move = [&](std::span<const iovec> local, std::uint64_t offset, std::uint64_t length) {
    const iovec remote{reinterpret_cast<void*>(address + offset), length};
    errno = EFAULT;  // what a short count means
    return std::cmp_equal(length, (writing ? process_vm_writev : process_vm_readv)(
                                      link_->pid, local.data(), local.size(), &remote, 1, 0));
  };
  // The kernel copies local pieces one after another, which puts the last word after the rest.
  const std::uint64_t body = writing && size > 8 ? size - 8 : 0;
  const std::array<iovec, 2> pieces{{{data, body}, {data + body, size - body}}};
  const std::span local(pieces);
  if (body == 0 || stores_stay_in_order) {
    if (move(local.last(body == 0 ? 1 : 2), 0, size)) return Outcome::done;
  } else if (move(local.first(1), 0, body)) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (move(local.last(1), body, size - body)) return Outcome::done;
  }
  if (errno == EFAULT) {
    // Packets would only make one of the two processes touch the same bad address itself.
    return beacon_.lit() ? Outcome::bad_memory : Outcome::use_packets;
  }
  link_->crosses = false;
  return Outcome::use_packets;
}

bool Lease::serves(const Request& request) const {
  const TransactionHeader& header = request.header;
  const Opcode op = header.opcode;
  if ((word_.load(std::memory_order_relaxed) & LinkMemory::refused) != 0) return false;
  if (is_atomic(op)) return mapped() && request.length <= 8;
  const bool reaches = on_accelerator(base_)
                           ? exported_ != nullptr
                           : mapped() || link_->crosses.load(std::memory_order_relaxed);
  if (!reaches) return false;
  // Writes with reduce are left to the Home, whose lock makes them atomic among themselves.
  if (header.element != 0 && !(op == Opcode::read && mapped())) return false;
  if (op == Opcode::read) return covers(header.address, request.length, may_read);
  return is_write(op) && !is_masked(op) && covers(header.address, request.length, may_write) &&
         (op == Opcode::write || request.issued < direct_length(request));
}

Lease::Outcome Lease::accelerate(Request& request, const Buffers& local, std::uint64_t length) {
  const std::uint64_t address = request.header.address + request.issued;
  DmaRun run(request.header.opcode != Opcode::read);
  bool added = true;
  local.for_each(request.issued, length,
                 [&](std::byte* data, std::uint64_t size, std::uint64_t at) {
                   added = added && run.add(*this, {data, address + at, size});
                 });
  return added && run.finish() ? Outcome::done : Outcome::use_packets;
}

Lease::Outcome Lease::advance(Request& request) {
  const TransactionHeader& header = request.header;
  if (is_atomic(header.opcode)) {
    std::array<std::byte, 8> old{};
    const Outcome outcome = atomic(header.opcode, AtomicFunction{header.function}, header.address,
                                   request.length, request.own.data(), old.data());
    const auto size = static_cast<std::uint32_t>(std::min(request.length, request.local.size()));
    if (outcome == Outcome::done) request.local.scatter(0, {old.data(), size});
    return outcome;
  }

  const std::uint64_t end = direct_length(request);
  const bool accelerated = is_accelerated(request.local.front());
  // A quarter, since the thread that runs a Jetty may have packets to serve too.
  const std::uint64_t length =
      std::min(end - request.issued, accelerated ? DmaRun::max_bytes / 4 : chunk);
  const std::uint64_t address = header.address + request.issued;
  const bool stream = request.length >= stream_from;
  Outcome outcome = length == 0 ? while_granted([] { return Outcome::done; }) : Outcome::done;
  const auto copy = [&](std::byte* data, std::uint64_t size, std::uint64_t at) {
    if (outcome != Outcome::done) return;
    outcome = header.opcode == Opcode::read ? read(address + at, data, size, stream)
                                            : write(address + at, data, size, stream);
  };
  const Buffers own(request.own.data(), request.own.size());
  const Buffers& local = request.own.empty() ? request.local : own;
  if (header.element != 0) {
    outcome = read_reduce(request, length);
  } else if (accelerated && length != 0) {
    outcome = accelerate(request, local, length);
  } else {
    local.for_each(request.issued, length, copy);
  }
  if (outcome != Outcome::done) return outcome;
  request.issued += length;
  if (request.issued < end) return Outcome::more;
  return end == request.length ? Outcome::done : Outcome::use_packets;
}

}  // namespace softub
