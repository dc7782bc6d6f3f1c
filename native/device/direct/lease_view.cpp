// A lease on an accelerator's memory: how it begins, and its views. Its copies are a DmaRun's.
#include <fcntl.h>
#include <unistd.h>

#include "device/direct/lease.hpp"
#include "device/memory/overlap.hpp"

namespace softub {

void Lease::begin_on_accelerator(const Fd& file) {
  ExportedMemory::Record record;
  const bool is_here = link_->pid == getpid();
  const bool is_exported = file && pread(file.get(), &record, sizeof record, 0) == sizeof record;
  if (!is_exported && !is_here) return;
  exported_ = std::make_shared<ExportedMemory>(
      record, is_here ? reinterpret_cast<std::byte*>(base_) : nullptr);
  link_->end_with_lease(slot_, exported_);
}

const char* Lease::describe_accelerator() const {
  if (!exported_) {
    return "same host and user, but the Home's GPU memory cannot be exported, as with torch's "
           "expandable segments, so it is staged through pinned memory and a shared-memory ring";
  }
  switch (exported_->state()) {
    case ExportedMemory::State::mapped:
      return "same host and user; the Home's GPU memory is mapped by CUDA IPC";
    case ExportedMemory::State::unreachable:
      return "same host and user, but CUDA IPC cannot map the Home's GPU memory on this process's "
             "GPU, so it is staged through pinned memory and a shared-memory ring";
    default:
      return "same host and user; CUDA IPC will map the Home's GPU memory when this process uses "
             "a GPU, and until then it is staged through pinned memory and a shared-memory ring";
  }
}

const char* Lease::view_obstacle() const {
  if (!exported_ || !exported_->is_allocated()) return "the Home's memory is not from alloc()";
  Accelerator* same = exported_->find_accelerator(true);
  if (same == nullptr) return "this process does not see the Home's GPU; see CUDA_VISIBLE_DEVICES";
  return !stands() || exported_->map(*same) ? nullptr
                                            : "CUDA IPC cannot map the Home's memory here";
}

std::shared_ptr<std::byte> Lease::view(std::uint64_t address, std::uint64_t size) {
  // The Home takes the end of the link to mean that its memory is unused, so a view keeps it open.
  struct View {
    ~View() {
      if (memory.empty()) return;
      // A framework drops a tensor while kernels that use it are still to run.
      mapper->wait_until_idle();
      unlist_aliases(memory);
      lease->link_->count_view(lease->slot_, -1);
      lease->leave();
    }

    std::shared_ptr<Lease> lease;
    Accelerator* mapper = nullptr;
    std::shared_ptr<std::byte> start;
    Fd socket;
    ByteSpan memory;
  };
  if (!stands() || !covers(address, size, may_read) || !covers(address, size, may_write)) return {};
  const auto view = make_fork_safe<View>();
  view->lease = shared_from_this();
  view->mapper = exported_->find_accelerator(true);
  view->start = exported_->map(*view->mapper);
  view->socket = Fd(checked(fcntl(link_->socket.get(), F_DUPFD_CLOEXEC, 0), "keeping a link open"));
  if (!view->start || !enter()) return {};
  link_->count_view(slot_, 1);
  view->memory = {view->start.get() + (address - base_), size};
  list_alias(view->memory, link_->eid, address);
  return {view, view->memory.data()};
}

}  // namespace softub
