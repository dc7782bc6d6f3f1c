// Paging by a userfaultfd. It hears only of accesses from user mode, which needs no privilege, so a
// system call that meets a missing or protected page fails with EFAULT.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <future>

#include "device/window/pager_mechanism.hpp"

namespace softub {
namespace {

// Older headers lack it.
constexpr int uffd_user_mode_only = 1;

uffdio_range addresses_of(ByteSpan pages) {
  return {reinterpret_cast<std::uintptr_t>(pages.data()), pages.size()};
}

int watch_pages(const Fd& faults, ByteSpan pages) {
  uffdio_register wanted{.range = addresses_of(pages),
                         .mode = UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_WP};
  return ioctl(faults.get(), UFFDIO_REGISTER, &wanted);
}

// The kernel says ENOENT to a range that spans two mappings, so that is tried again in halves.
template <typename Call>
void in_each_mapping(Range pages, const char* what, const Call& call) {
  const int result = call(pages);
  if (result < 0 && errno == ENOENT && pages.size() > page_size) {
    const std::uint64_t middle = pages.begin + page_floor(pages.size() / 2);
    in_each_mapping({pages.begin, middle}, what, call);
    in_each_mapping({middle, pages.end}, what, call);
  } else {
    checked(result, what);
  }
}

class UserfaultPaging final : public PagingMechanism {
 public:
  UserfaultPaging(const Area& area, Fd faults) : area_(area), faults_(std::move(faults)) {}

  void take(Range pages) override {
    checked(watch_pages(faults_, area_[pages]), "watching a window's pages");
    checked(area_.allow(pages, PROT_READ | PROT_WRITE) ? 0 : -1, "watching a window's pages");
  }

  // A mapping that is watched already moves into place. That waits until its event has been read,
  // which the pager's thread cannot be relied on to do, since `serve` may be waiting for the
  // caller.
  void take_back(Range pages) override {
    Area blank(pages.size());
    checked(watch_pages(faults_, blank[blank.all()]), "watching a window's pages");
    std::packaged_task<void()> move([&] { area_.adopt(pages.begin, blank); });
    std::future<void> moved = move.get_future();
    std::thread mover = start_thread("softub-remap", std::ref(move));
    while (moved.wait_for(20us) != std::future_status::ready) {
      // A fault that is read here comes again, for the pager's thread.
      if (const auto fault = read_fault()) wake({fault->page, fault->page + page_size});
    }
    mover.join();
    moved.get();
  }

  void fill(Range pages, const std::byte* from, bool writable) override {
    in_each_mapping(pages, "filling a window's pages", [&](Range left) {
      while (true) {
        uffdio_copy copy{.dst = addresses_of(area_[left]).start,
                         .src = reinterpret_cast<std::uintptr_t>(from + (left.begin - pages.begin)),
                         .len = left.size(),
                         .mode = UFFDIO_COPY_MODE_DONTWAKE | (writable ? 0 : UFFDIO_COPY_MODE_WP)};
        const int result = ioctl(faults_.get(), UFFDIO_COPY, &copy);
        if (result == 0 || errno != EAGAIN) return result;
        left.begin += std::max<std::int64_t>(copy.copy, 0);
      }
    });
  }

  void protect(Range pages, bool on) override {
    in_each_mapping(pages, "protecting a window's pages", [&](Range part) {
      uffdio_writeprotect change{addresses_of(area_[part]), on ? UFFDIO_WRITEPROTECT_MODE_WP : 0};
      return ioctl(faults_.get(), UFFDIO_WRITEPROTECT, &change);
    });
  }

  void drop(Range pages) override { area_.drop(pages); }

  void wake(Range pages) override {
    uffdio_range range = addresses_of(area_[pages]);
    ioctl(faults_.get(), UFFDIO_WAKE, &range);
  }

  const std::byte* contents() const override { return area_.data(); }

  std::optional<Pager::Fault> next() override {
    while (true) {
      std::array<pollfd, 2> fds{{{faults_.get(), POLLIN, 0}, {stop_.fd(), POLLIN, 0}}};
      poll_until(fds, {});
      if (fds[1].revents != 0) return {};
      if (const auto fault = read_fault()) return fault;
    }
  }

  void stop() override { stop_.set(); }

 private:
  std::optional<Pager::Fault> read_fault() const {
    uffd_msg message{};
    if (read(faults_.get(), &message, sizeof message) != sizeof message ||
        message.event != UFFD_EVENT_PAGEFAULT) {
      return {};
    }
    const auto& fault = message.arg.pagefault;
    return Pager::Fault{page_floor(fault.address - reinterpret_cast<std::uintptr_t>(area_.data())),
                        (fault.flags & UFFD_PAGEFAULT_FLAG_WRITE) != 0,
                        static_cast<pid_t>(fault.feat.ptid)};
  }

  const Area& area_;
  Fd faults_;
  Signal stop_;
};

}  // namespace

std::unique_ptr<PagingMechanism> page_by_userfaultfd(const Area& area) {
  Fd faults(
      static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | uffd_user_mode_only)));
  if (!faults && (errno == EMFILE || errno == ENFILE || errno == ENOMEM)) {
    checked(-1, "creating a userfaultfd");
  }
  uffdio_api api{.api = UFFD_API, .features = UFFD_FEATURE_THREAD_ID | UFFD_FEATURE_EVENT_REMAP};
  if (!faults || ioctl(faults.get(), UFFDIO_API, &api) < 0) return nullptr;
  const Area trial(page_size);
  if (watch_pages(faults, trial[trial.all()]) < 0) return nullptr;
  return std::make_unique<UserfaultPaging>(area, std::move(faults));
}

}  // namespace softub
