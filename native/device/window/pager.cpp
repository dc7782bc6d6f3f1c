#include "device/window/pager.hpp"

#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <csignal>
#include <mutex>

#include "device/window/pager_mechanism.hpp"
#include "device/window/runs.hpp"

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

}  // namespace

class Pager::Core : public std::enable_shared_from_this<Core> {
 public:
  using enum PageState;

  Core(std::shared_ptr<Area> pages, std::shared_ptr<Serve> call)
      : area(std::move(pages)), serve(std::move(call)), states(area->all(), forbidden) {}

  // These need the lock.
  void arm();
  void make_missing(Range pages);
  void refuse(const Fault& fault, std::string_view line);

  const std::shared_ptr<Area> area;
  std::mutex mutex;
  std::shared_ptr<Serve> serve;
  Runs<PageState> states;
  std::unique_ptr<PagingMechanism> mechanism;
  std::thread thread;
  // No page is forbidden.
  bool armed = false;

 private:
  void serve_faults();

  bool said_ = false;
  std::optional<Fault> signalled_;
};

void Pager::Core::arm() {
  if (armed) return;
  if (!mechanism) mechanism = page_by_userfaultfd(*area);
  if (!mechanism) throw NoUserfaultfd("userfaultfd is forbidden, or cannot protect pages");
  if (!thread.joinable()) {
    thread = start_thread("softub-window", [self = shared_from_this()] { self->serve_faults(); });
  }
  for (const auto& [pages, state] : states.in(area->all())) {
    if (state != forbidden) continue;
    mechanism->take(pages);
    states.set(pages, missing);
  }
  armed = true;
}

void Pager::Core::make_missing(Range pages) {
  arm();
  mechanism->take_back(pages);
  states.set(pages, missing);
}

void Pager::Core::serve_faults() {
  while (const auto fault = mechanism->next()) {
    std::unique_lock lock(mutex);
    const std::shared_ptr<Serve> call = serve;
    lock.unlock();
    try {
      (*call)(*fault);
    } catch (const std::exception& error) {
      lock.lock();
      refuse(*fault, error.what());
    }
  }
}

void Pager::Core::refuse(const Fault& fault, std::string_view line) {
  if (!std::exchange(said_, true)) say_line(line);
  const Range page{fault.page, fault.page + page_size};
  const PageState state = states.at(fault.page).value;
  if (state == refused || (state == missing && area->poison(page))) {
    states.set(page, refused);
  } else {
    // A page that is here must stay, so the signal is sent. If the same access comes again, that
    // was blocked or ignored.
    if (signalled_ && signalled_->thread == fault.thread && signalled_->page == fault.page) {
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

Pager::Pager(std::shared_ptr<Area> area, Serve serve)
    : core_(std::make_shared<Core>(std::move(area), std::make_shared<Serve>(std::move(serve)))) {
  checked(core_->area->forbid(core_->area->all()) ? 0 : -1, "reserving addresses for a window");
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
}

void Pager::arm() {
  const std::lock_guard lock(core_->mutex);
  core_->arm();
}

void Pager::set_serve(Serve serve) {
  auto other = std::make_shared<Serve>(std::move(serve));
  const std::lock_guard lock(core_->mutex);
  core_->serve.swap(other);
}

void Pager::fill(Range pages, const std::byte* from, bool writable) {
  const std::lock_guard lock(core_->mutex);
  core_->arm();
  for (const auto& [run, state] : core_->states.in(pages)) {
    if (state == PageState::refused) core_->make_missing(run);
  }
  core_->mechanism->fill(pages, from, writable);
  core_->states.set(pages, writable ? PageState::writable : PageState::read_only);
}

void Pager::protect(Range pages, bool on) {
  const std::lock_guard lock(core_->mutex);
  const PageState wanted = on ? PageState::read_only : PageState::writable;
  for (const auto& [run, state] : core_->states.in(pages)) {
    if (!is_present(state) || (on && state == wanted)) continue;
    core_->mechanism->protect(run, on);
    core_->states.set(run, wanted);
  }
}

void Pager::drop(Range pages) {
  const std::lock_guard lock(core_->mutex);
  for (const auto& [run, state] : core_->states.in(pages)) {
    if (!is_present(state)) continue;
    core_->mechanism->drop(run);
    core_->states.set(run, PageState::missing);
  }
}

void Pager::wake(Range pages) {
  const std::lock_guard lock(core_->mutex);
  if (core_->mechanism) core_->mechanism->wake(pages);
}

const std::byte* Pager::contents() const {
  const std::lock_guard lock(core_->mutex);
  return core_->mechanism ? core_->mechanism->contents() : core_->area->data();
}

void Pager::show(Range pages, std::byte* source, bool writable) {
  const std::lock_guard lock(core_->mutex);
  core_->area->alias(pages, source, writable);
  core_->states.set(pages, PageState::shown);
}

void Pager::hide(Range pages) noexcept {
  const std::lock_guard lock(core_->mutex);
  try {
    core_->make_missing(pages);
  } catch (const std::exception&) {
    if (!core_->area->forbid(pages)) {
      say_line("a window cannot let go of its Home's pages, since the process is out of mappings");
      die_of_bus_error();
    }
    core_->states.set(pages, PageState::forbidden);
    core_->armed = false;
  }
}

void Pager::refuse(const Fault& fault, std::string_view line) noexcept {
  const std::lock_guard lock(core_->mutex);
  core_->refuse(fault, line);
}

}  // namespace softub
