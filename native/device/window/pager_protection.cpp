// Paging by page protection. The area maps a memfd, which is filled before its pages are opened to
// the program. A system call that meets a closed page fails with EFAULT.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <condition_variable>
#include <fstream>

#include "device/window/pager_mechanism.hpp"
#include "device/window/runs.hpp"

namespace softub {
namespace {

// Each run of pages with one protection is a mapping, of which the kernel allows a process only so
// many. Pagers leave most to the program.
std::size_t mapping_budget() {
  std::size_t limit = 0;
  std::ifstream("/proc/sys/vm/max_map_count") >> limit;
  return (limit != 0 ? limit : 65530) / 4;
}

std::atomic<std::size_t> protecting_pagers{0};
std::atomic<std::size_t> protection_runs{0};

int protection_for(bool writable) { return writable ? PROT_READ | PROT_WRITE : PROT_READ; }

bool has_signal_to_take(const sigset_t& blocked) {
  sigset_t pending;
  sigpending(&pending);
  for (int number = 1; number < NSIG; ++number) {
    if (sigismember(&pending, number) == 1 && sigismember(&blocked, number) == 0) return true;
  }
  return false;
}

class ProtectionPaging final : public PagingMechanism {
 public:
  explicit ProtectionPaging(const Area& area)
      : area_(area),
        file_(checked(memfd_create("softub-window", MFD_CLOEXEC), "creating a window's memory")),
        closed_(area.all().end),
        contents_(area.all().end),
        applied_(area.all(), foreign),
        holds_(area.all(), 0) {
    checked(ftruncate(file_.get(), static_cast<off_t>(area.all().end)), "sizing a window's memory");
    closed_.map(file_, PROT_NONE);
    contents_.map(file_, PROT_READ);
    ++protecting_pagers;
  }

  ~ProtectionPaging() override {
    --protecting_pagers;
    protection_runs -= applied_.size() - 1;
  }

  void take(Range pages) override {
    area_.alias(pages, closed_.data() + pages.begin, true);
    note(pages, PROT_NONE);
  }
  void take_back(Range pages) override { take(pages); }
  void release(Range pages) override { note(pages, foreign); }

  void fill(Range pages, const std::byte* from, bool writable) override {
    for (Range left = pages; !left.empty();) {
      const ssize_t written = pwrite(file_.get(), from + (left.begin - pages.begin), left.size(),
                                     static_cast<off_t>(left.begin));
      if (written < 0 && errno != EINTR) checked(-1, "filling a window's pages");
      left.begin += std::max<ssize_t>(written, 0);
    }
    apply(pages, protection_for(writable));
    area_.populate(pages, false);
  }

  void protect(Range pages, bool on) override {
    apply(pages, protection_for(!on));
    if (!on) wake(pages);
  }

  void drop(Range pages) override {
    apply(pages, PROT_NONE);
    checked(fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                      static_cast<off_t>(pages.begin), static_cast<off_t>(pages.size())),
            "dropping a window's pages");
  }

  bool restore(Range pages, bool writable) override {
    const auto applied = applied_.at(pages.begin);
    if (applied.value == protection_for(writable) && applied.range.end >= pages.end) return false;
    apply(pages, protection_for(writable));
    return true;
  }

  void hold(Range pages, bool on) override {
    for (const auto& [run, count] : holds_.in(pages)) holds_.set(run, count + (on ? 1 : -1));
  }

  const std::byte* contents() const override { return contents_.data(); }

  bool wait(const Pager::Fault& fault, const sigset_t& blocked,
            std::unique_lock<std::mutex>& pager_lock) override {
    Sleeper sleeper{fault};
    std::unique_lock lock(mutex_);
    sleepers_.push_back(&sleeper);
    lock.unlock();
    pager_lock.unlock();
    arrived_.notify_one();
    // Other signals are blocked here. It leaves to take one, and then faults again.
    constexpr timespec look_after{0, 20'000'000};
    do {
      syscall(SYS_futex, &sleeper.woken, FUTEX_WAIT_PRIVATE, 0, &look_after);
    } while (sleeper.woken == 0 && !has_signal_to_take(blocked));
    if (sleeper.woken != 0) return true;
    lock.lock();
    std::erase(sleepers_, &sleeper);
    return true;
  }

  void wake(Range pages) override {
    const std::lock_guard lock(mutex_);
    std::erase_if(sleepers_, [&](Sleeper* sleeper) {
      if (sleeper->fault.page < pages.begin || sleeper->fault.page >= pages.end) return false;
      std::atomic<std::uint32_t>* word = &sleeper->woken;
      *word = 1;
      syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1);
      return true;
    });
  }

  std::optional<Pager::Fault> next() override {
    std::unique_lock lock(mutex_);
    for (; !stopped_; arrived_.wait(lock)) {
      for (Sleeper* sleeper : sleepers_) {
        if (!std::exchange(sleeper->reported, true)) return sleeper->fault;
      }
    }
    return {};
  }

  void stop() override {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    arrived_.notify_one();
  }

 private:
  // In place of a protection, where the area maps something else.
  static constexpr int foreign = -1;
  // Enough for any one instruction of each of several threads.
  static constexpr std::size_t least_share = 64;

  struct Sleeper {
    Pager::Fault fault;
    bool reported = false;
    std::atomic<std::uint32_t> woken = 0;
  };

  void note(Range pages, int protection) {
    const std::size_t before = applied_.size();
    applied_.set(pages, protection);
    protection_runs += applied_.size() - before;
  }

  void apply(Range pages, int protection) {
    const std::size_t share = std::max(least_share, budget_ / protecting_pagers);
    if (protection_runs > budget_ && applied_.size() > unavoidable_ + share) close_all();
    if (!area_.allow(pages, protection)) {
      close_all();
      checked(area_.allow(pages, protection) ? 0 : -1, "protecting a window's pages");
    }
    note(pages, protection);
  }

  // That joins their mappings. Pages that are present are restored when they are touched.
  void close_all() {
    Runs<bool> closable(area_.all(), false);
    for (const auto& [run, protection] : applied_.in(area_.all())) {
      closable.set(run, protection != foreign);
    }
    for (const auto& [run, count] : holds_.in(area_.all())) {
      if (count != 0) closable.set(run, false);
    }
    for (const auto& [run, can_close] : closable.in(area_.all())) {
      if (!can_close) continue;
      // If the kernel stops half-way, a protection that is noted too low only costs a call.
      area_.allow(run, PROT_NONE);
      note(run, PROT_NONE);
    }
    unavoidable_ = applied_.size();
  }

  const Area& area_;
  const std::size_t budget_ = mapping_budget();
  Fd file_;
  // The file with no access, to be mapped into the area in one step, and the file for reading.
  Area closed_;
  Area contents_;
  Runs<int> applied_;
  Runs<int> holds_;
  std::size_t unavoidable_ = 0;

  std::mutex mutex_;
  std::condition_variable arrived_;
  // At most one for each thread.
  std::vector<Sleeper*> sleepers_;
  bool stopped_ = false;
};

}  // namespace

std::unique_ptr<PagingMechanism> page_by_protection(const Area& area) {
  return std::make_unique<ProtectionPaging>(area);
}

}  // namespace softub
