#include "device/window/pager.hpp"

#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <mutex>

#include "device/window/pager_mechanism.hpp"
#include "device/window/runs.hpp"
#include "os/fault_handler.hpp"

namespace softub {
namespace {

enum class PageState : std::uint8_t {
  // Missing, and not yet the mechanism's.
  forbidden,
  missing,
  read_only,
  writable,
  shown,
  // Missing, and mapped so that it gives SIGBUS.
  refused,
};

bool is_present(PageState state) {
  return state == PageState::read_only || state == PageState::writable;
}

void say_line(std::string_view line) {
  const auto part = [](std::string_view text) {
    return iovec{const_cast<char*>(text.data()), text.size()};
  };
  const std::array parts{part("softub: "), part(line), part("\n")};
  [[maybe_unused]] const ssize_t written = writev(STDERR_FILENO, parts.data(), parts.size());
}

// As the kernel does for a fault whose signal is blocked or ignored.
void die_of_bus_error() {
  std::signal(SIGBUS, SIG_DFL);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, SIGBUS);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  std::raise(SIGBUS);
}

// Whether the SIGBUS that a thread was sent has been ignored or blocked, as far as can be told.
bool has_missed_bus_error(pid_t thread) {
  std::ifstream status("/proc/self/task/" + std::to_string(thread) + "/status");
  bool is_known = false;
  for (std::string line; std::getline(status, line);) {
    if (!line.starts_with("SigPnd:") && !line.starts_with("SigIgn:")) continue;
    if ((std::strtoull(&line[line.find(':') + 1], nullptr, 16) >> (SIGBUS - 1) & 1) != 0)
      return true;
    is_known = true;
  }
  return !is_known;
}

}  // namespace

// The process's pagers, for the fault handler and for forks. No other lock is taken under its own.
class Pager::Registry {
 public:
  // Never destroyed, since threads may fault after main() has returned.
  static Registry& get();

  void add(Pager& pager);
  void remove(Pager& pager);
  void catch_faults();

 private:
  static bool claim(const Touch& touch);
  void before_fork();
  void in_child();

  std::mutex mutex_;
  // By the ends of their areas.
  std::map<const std::byte*, Pager*> pagers_;
};

class Pager::Core : public std::enable_shared_from_this<Core> {
 public:
  using enum PageState;

  Core(std::shared_ptr<Area> pages, Serve call, bool may_use_userfaultfd)
      : area(std::move(pages)),
        serve(std::move(call)),
        tries_userfaultfd(may_use_userfaultfd),
        states(area->all(), forbidden) {}

  // In the signal handler. False if the pager is not what stopped the access.
  bool on_touch(const Touch& touch);

  // These need the lock.
  void arm();
  void set(Range pages, PageState state);
  void make_missing(Range pages);
  void refuse(const Fault& fault, std::string_view line, bool for_good = true);

  const std::shared_ptr<Area> area;
  const Serve serve;
  const bool tries_userfaultfd;
  std::mutex mutex;
  Runs<PageState> states;
  std::unique_ptr<PagingMechanism> mechanism;
  std::thread thread;
  // No page is forbidden.
  bool armed = false;

 private:
  void serve_faults();

  bool said_ = false;
  std::optional<Fault> signalled_;
  // The last access that was let try again for no reason that could be seen.
  std::optional<Fault> retried_;
};

Pager::Registry& Pager::Registry::get() {
  static Registry* const instance = [] {
    pthread_atfork([] { get().before_fork(); }, [] { get().mutex_.unlock(); },
                   [] { get().in_child(); });
    return new Registry;
  }();
  return *instance;
}

void Pager::Registry::add(Pager& pager) {
  const Area& area = *pager.core_->area;
  const std::lock_guard lock(mutex_);
  pagers_[area.data() + area.all().end] = &pager;
}

void Pager::Registry::remove(Pager& pager) {
  const std::lock_guard lock(mutex_);
  std::erase_if(pagers_, [&](const auto& entry) { return entry.second == &pager; });
}

void Pager::Registry::catch_faults() {
  const std::lock_guard lock(mutex_);
  prepare_fault_handler();
  install_fault_handler(claim);
}

bool Pager::Registry::claim(const Touch& touch) {
  std::unique_lock lock(get().mutex_);
  const auto found = get().pagers_.upper_bound(touch.address);
  if (found == get().pagers_.end()) return false;
  const std::shared_ptr<Core> core = found->second->core_;
  lock.unlock();
  return touch.address >= core->area->data() && core->on_touch(touch);
}

void Pager::Registry::before_fork() {
  mutex_.lock();
  if (!pagers_.empty()) prepare_fault_handler();
}

// The areas are holes here, so they are taken before anything is allocated.
void Pager::Registry::in_child() {
  std::erase_if(pagers_,
                [](const auto& entry) { return entry.second->core_->area->is_borrowed(); });
  for (const auto& [end, pager] : pagers_) pager->core_->area->reserve_again();
  for (const auto& [end, pager] : pagers_) {
    // It is leaked, since another thread of the parent may have been half-way through changing it.
    const Core& old = **new std::shared_ptr(pager->core_);
    pager->core_ = std::make_shared<Core>(old.area, old.serve, old.tries_userfaultfd);
  }
  inherit_fault_handler();
  if (!pagers_.empty()) install_fault_handler(claim);
  mutex_.unlock();
}

bool Pager::Core::on_touch(const Touch& touch) {
  Fault fault{page_floor(touch.address - area->data()), touch.writing.value_or(false), gettid()};
  std::unique_lock lock(mutex);
  try {
    const PageState state = states.at(fault.page).value;
    if (state == forbidden) {
      arm();
      return true;
    }
    if (is_present(state) &&
        mechanism->restore({fault.page, fault.page + page_size}, state == writable)) {
      retried_.reset();
      return true;
    }
    // The page may have changed since the access. If it has not, the same access comes again.
    const bool again = retried_ && retried_->thread == fault.thread && retried_->page == fault.page;
    if (again && !touch.writing && state == read_only) fault.writing = true;
    if ((state == missing || (state == read_only && fault.writing)) &&
        mechanism->wait(fault, *touch.blocked, lock)) {
      return true;
    }
    retried_ = again ? std::nullopt : std::optional(fault);
    return !again;
  } catch (const std::exception& error) {
    refuse(fault, std::string("an access to a window cannot go on: ") + error.what());
    return true;
  }
}

void Pager::Core::arm() {
  if (armed) return;
  if (!mechanism && tries_userfaultfd) mechanism = page_by_userfaultfd(*area);
  if (!mechanism) {
    Registry::get().catch_faults();
    mechanism = page_by_protection(*area);
  }
  if (!thread.joinable()) {
    thread = start_thread("softub-window", [self = shared_from_this()] { self->serve_faults(); });
  }
  for (const auto& [pages, state] : states.in(area->all())) {
    if (state != forbidden) continue;
    mechanism->take(pages);
    set(pages, missing);
  }
  armed = true;
}

void Pager::Core::set(Range pages, PageState state) {
  states.set(pages, state);
  retried_.reset();
  if (mechanism && state != missing && !is_present(state)) mechanism->release(pages);
}

void Pager::Core::make_missing(Range pages) {
  arm();
  mechanism->take_back(pages);
  set(pages, missing);
}

void Pager::Core::serve_faults() {
  while (const auto fault = mechanism->next()) {
    try {
      serve(*fault);
    } catch (const std::exception& error) {
      const std::lock_guard lock(mutex);
      refuse(*fault, error.what());
    }
  }
}

void Pager::Core::refuse(const Fault& fault, std::string_view line, bool for_good) {
  if (!std::exchange(said_, true)) say_line(line);
  const Range page{fault.page, fault.page + page_size};
  const PageState state = states.at(fault.page).value;
  if (state == refused ||
      (for_good && (state == missing || state == forbidden) && area->poison(page))) {
    set(page, refused);
  } else {
    // The page must stay as it is, so the signal is sent.
    if (signalled_ && signalled_->thread == fault.thread && signalled_->page == fault.page &&
        has_missed_bus_error(fault.thread)) {
      die_of_bus_error();
    }
    signalled_ = fault;
    siginfo_t info{};
    info.si_signo = SIGBUS;
    info.si_code = SI_QUEUE;
    info.si_addr = area->data() + fault.page;
    syscall(SYS_rt_tgsigqueueinfo, getpid(), fault.thread, SIGBUS, &info);
  }
  if (mechanism) mechanism->wake(page);
}

std::unique_ptr<Pager> Pager::open(std::shared_ptr<Area> area, Serve serve) {
  return std::make_unique<Pager>(std::move(area), std::move(serve));
}

Pager::Pager(std::shared_ptr<Area> area, Serve serve) {
  checked(area->forbid(area->all()) ? 0 : -1, "reserving addresses for a window");
  const char* setting = std::getenv("SOFTUB_USERFAULTFD");
  core_ = std::make_shared<Core>(std::move(area), std::move(serve),
                                 setting == nullptr || std::string_view(setting) != "0");
  Registry::get().add(*this);
}

void Pager::stop() {
  if (core_->thread.joinable()) {
    core_->mechanism->stop();
    if (core_->thread.get_id() == std::this_thread::get_id()) {
      core_->thread.detach();
    } else {
      core_->thread.join();
    }
  }
}

Pager::~Pager() {
  stop();
  const Area& area = *core_->area;
  if (!area.poison(area.all())) area.forbid(area.all());
  wake(area.all());
  Registry::get().remove(*this);
}

void Pager::arm() {
  const std::lock_guard lock(core_->mutex);
  core_->arm();
}

void Pager::fill(Range pages, const std::byte* from, bool writable) {
  const std::lock_guard lock(core_->mutex);
  core_->arm();
  for (const auto& [run, state] : core_->states.in(pages)) {
    if (state == PageState::refused) core_->make_missing(run);
  }
  core_->mechanism->fill(pages, from, writable);
  core_->set(pages, writable ? PageState::writable : PageState::read_only);
}

void Pager::protect(Range pages, bool on) {
  const std::lock_guard lock(core_->mutex);
  const PageState wanted = on ? PageState::read_only : PageState::writable;
  for (const auto& [run, state] : core_->states.in(pages)) {
    if (!is_present(state) || (on && state == wanted)) continue;
    core_->mechanism->protect(run, on);
    core_->set(run, wanted);
  }
}

void Pager::drop(Range pages) {
  const std::lock_guard lock(core_->mutex);
  for (const auto& [run, state] : core_->states.in(pages)) {
    if (!is_present(state)) continue;
    core_->mechanism->drop(run);
    core_->set(run, PageState::missing);
  }
}

void Pager::wake(Range pages) {
  const std::lock_guard lock(core_->mutex);
  if (core_->mechanism) core_->mechanism->wake(pages);
}

void Pager::restore(Range pages) {
  const std::lock_guard lock(core_->mutex);
  for (const auto& [run, state] : core_->states.in(pages)) {
    if (!is_present(state) || !core_->mechanism->restore(run, state == PageState::writable))
      continue;
    core_->set(run, state);
  }
}

void Pager::hold(Range pages, bool on) {
  const std::lock_guard lock(core_->mutex);
  core_->arm();
  core_->mechanism->hold(pages, on);
}

const std::byte* Pager::contents() const {
  const std::lock_guard lock(core_->mutex);
  return core_->mechanism ? core_->mechanism->contents() : core_->area->data();
}

void Pager::show(Range pages, std::byte* source, bool writable) {
  const std::lock_guard lock(core_->mutex);
  core_->area->alias(pages, source, writable);
  core_->set(pages, PageState::shown);
}

void Pager::hide(Range pages) noexcept {
  const std::lock_guard lock(core_->mutex);
  try {
    core_->make_missing(pages);
  } catch (const std::exception&) {
    Registry::get().catch_faults();
    if (!core_->area->forbid(pages)) {
      say_line("a window cannot let go of its Home's pages, since the process is out of mappings");
      die_of_bus_error();
    }
    core_->set(pages, PageState::forbidden);
    core_->armed = false;
  }
}

void Pager::refuse(const Fault& fault, std::string_view line) noexcept {
  const std::lock_guard lock(core_->mutex);
  core_->refuse(fault, line);
}

void Pager::refuse_once(const Fault& fault, std::string_view line) noexcept {
  const std::lock_guard lock(core_->mutex);
  core_->refuse(fault, line, false);
}

}  // namespace softub
