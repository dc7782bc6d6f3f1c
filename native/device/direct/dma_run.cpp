#include "device/direct/dma_run.hpp"

#include "accelerator/copier.hpp"

namespace softub {

DmaRun::~DmaRun() {
  for (const Entered& each : entered_) each.lease->leave();
}

bool DmaRun::add(Lease& lease, const Lease::Piece& piece) {
  const Reach reach = on_accelerator(lease.base_) ? Reach::exported
                      : lease.mapped()            ? Reach::mapped
                                                  : Reach::cross;
  if (entered_.empty()) {
    reach_ = reach;
    local_tag_ = tag_of(piece.local);
  }
  if (reach != reach_ || tag_of(piece.local) != local_tag_ ||
      !lease.covers(piece.address, piece.size, writing_ ? may_write : may_read)) {
    return false;
  }
  try {
    const Entered* entered = enter(lease, piece.local);
    if (entered == nullptr || !entered->start) return false;
    std::byte* remote = entered->start.get() + (piece.address - lease.base_);
    for (Copy rest{writing_ ? remote : piece.local, writing_ ? piece.local : remote, piece.size};
         rest.size != 0;) {
      std::uint64_t size = rest.size;
      if (reach == Reach::mapped) {
        const PinnedBlocks::Block block =
            entered->pinned->pin(accelerator_at(piece.local), writing_ ? rest.to : rest.from);
        if (!block.is_pinned) {
          all_pinned_ = false;
          lease.pinned_->has_failed = true;
        }
        size = std::min(size, block.bytes_left);
        // Joined to the copy before, it would cross from one block into the next.
        if (block.starts_here) copies_.push_back({rest.to, rest.from, 0});
      }
      append_joined(copies_, {rest.to, rest.from, size});
      rest = {rest.to + size, rest.from + size, rest.size - size};
    }
    return true;
  } catch (const AcceleratorError&) {
    return false;
  }
}

const DmaRun::Entered* DmaRun::enter(Lease& lease, const std::byte* local) {
  const auto found = std::ranges::lower_bound(entered_, &lease, {}, &Entered::lease);
  if (found != entered_.end() && found->lease == &lease) return &*found;
  if (lease.home_stall_.is_stalled() || !lease.enter()) return nullptr;
  Entered& entered = *entered_.insert(found, {&lease});
  if (reach_ == Reach::cross) {
    entered.start = {std::shared_ptr<void>(), reinterpret_cast<std::byte*>(lease.base_)};
  } else if (reach_ == Reach::mapped) {
    lease.link_->end_with_lease(lease.slot_, lease.pinned_);
    entered.pinned = lease.pinned_->blocks();
    if (entered.pinned) entered.start = {entered.pinned, lease.memory_};
  } else if (ExportedMemory* exported = lease.exported_.get()) {
    Accelerator* user =
        on_accelerator(local) ? &accelerator_at(local) : exported->find_accelerator(false);
    if (user != nullptr) entered.start = exported->map(*user);
  }
  return &entered;
}

bool DmaRun::finish() {
  if (copies_.empty()) return true;
  try {
    if (reach_ == Reach::exported) {
      copy_anywhere(copies_);
      return true;
    }
    Copier copier(accelerator_at(writing_ ? copies_.front().from : copies_.front().to));
    Copier::HostCopy host = copy_on_host;
    if (reach_ == Reach::cross) {
      host = [this](std::span<const Copy> some) { return cross(some); };
    } else if (all_pinned_) {
      copier.copy(copies_, writing_);
      return true;
    }
    return writing_ ? copier.download(copies_, host) : copier.upload(copies_, host);
  } catch (const AcceleratorError&) {
    return false;
  }
}

// The last goes as a lone piece does, which puts its last word after all the rest.
bool DmaRun::cross(std::span<const Copy> copies) const {
  std::vector<Lease::Piece> pieces;
  pieces.reserve(copies.size());
  for (const auto& [to, from, size] : copies) {
    pieces.push_back({writing_ ? const_cast<std::byte*>(from) : to,
                      reinterpret_cast<std::uintptr_t>(writing_ ? to : from), size});
  }
  const Lease::Piece last = pieces.back();
  pieces.pop_back();
  Lease& lease = *entered_.front().lease;
  return (pieces.empty() || lease.cross_many(writing_, pieces) == Lease::Outcome::done) &&
         lease.cross(writing_, last.address, last.local, last.size) == Lease::Outcome::done;
}

}  // namespace softub
