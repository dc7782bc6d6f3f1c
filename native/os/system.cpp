#include "os/system.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <exception>
#include <map>
#include <mutex>
#include <string>
#include <system_error>
#include <unordered_set>

namespace softub {

std::atomic<std::uint32_t> fork_generation{0};

namespace {

struct OpenFds {
  std::mutex mutex;
  std::unordered_set<int> fds;
};

// Never destroyed, since controller threads may outlive main().
OpenFds& open_fds() {
  static OpenFds* const instance = [] {
    pthread_atfork([] { open_fds().mutex.lock(); }, [] { open_fds().mutex.unlock(); },
                   [] {
                     for (const int fd : open_fds().fds) ::close(fd);
                     open_fds().fds.clear();
                     ++fork_generation;
                     open_fds().mutex.unlock();
                   });
    return new OpenFds;
  }();
  return *instance;
}

}  // namespace

Fd::Fd(int fd) : fd_(fd) {
  if (fd < 0) return;
  const std::lock_guard lock(open_fds().mutex);
  open_fds().fds.insert(fd);
}

Fd::~Fd() {
  if (fd_ < 0 || stamp_.inherited()) return;
  const std::lock_guard lock(open_fds().mutex);
  open_fds().fds.erase(fd_);
  ::close(fd_);
}

Signal::Signal() : fd_(checked(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC), "creating an eventfd")) {}

void Signal::set() const { eventfd_write(fd(), 1); }

void Signal::clear() const {
  // A program that is given the descriptor may make it blocking, or read it itself.
  pollfd readable{fd(), POLLIN, 0};
  eventfd_t count = 0;
  if (poll(&readable, 1, 0) > 0) eventfd_read(fd(), &count);
}

Mapping::Mapping(const Fd& file, std::size_t size, bool writable) {
  struct stat status{};
  checked(fstat(file.get(), &status), "inspecting shared memory");
  const int seals = checked(fcntl(file.get(), F_GET_SEALS), "inspecting shared memory");
  if (std::cmp_less(status.st_size, size) || (seals & F_SEAL_SHRINK) == 0) {
    throw std::system_error(EINVAL, std::generic_category(), "shared memory is too short");
  }
  void* data =
      mmap(nullptr, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, file.get(), 0);
  checked(data == MAP_FAILED ? -1 : 0, "mapping shared memory");
  bytes_ = {static_cast<std::byte*>(data), size};
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

SharedMemory::SharedMemory(const char* name, std::size_t size)
    : file(checked(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "creating shared memory")) {
  checked(ftruncate(file.get(), static_cast<off_t>(size)), "sizing shared memory");
  checked(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW), "sealing shared memory");
  mapping = Mapping(file, size, true);
  // In steps, because a signal makes fallocate undo its work.
  constexpr std::size_t step = 16 << 20;
  for (std::size_t done = 0; done < size;) {
    const std::size_t length = std::min(step, size - done);
    const int result =
        fallocate(file.get(), 0, static_cast<off_t>(done), static_cast<off_t>(length));
    if (result < 0 && errno == EINTR) continue;
    checked(result, "reserving shared memory");
    done += length;
  }
}

void populate(std::byte* memory, std::size_t size, bool writing) {
  constexpr int populate_read = 22;  // MADV_POPULATE_READ and _WRITE, which older headers lack
  constexpr int populate_write = 23;
  madvise(memory, size, writing ? populate_write : populate_read);
}

Fd SharedMemory::read_only() const {
  return Fd(open(("/proc/self/fd/" + std::to_string(file.get())).c_str(), O_RDONLY | O_CLOEXEC));
}

void* process_wide(const char* name, void* (*make)()) {
  static std::mutex mutex;
  static auto* const objects = new std::map<std::string, void*>;
  const std::lock_guard lock(mutex);
  void*& object = (*objects)[name];
  if (object == nullptr) object = make();
  return object;
}

int checked(int result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

bool set_option(const Fd& socket, int level, int name, int value) {
  return setsockopt(socket.get(), level, name, &value, sizeof value) == 0;
}

std::uint64_t secure_random() {
  std::uint64_t value = 0;
  checked(getentropy(&value, sizeof value), "reading the system's random source");
  return value;
}

Instant monotonic_now() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return {(static_cast<std::uint64_t>(now.tv_sec) * 1'000'000'000 + now.tv_nsec) * 1000};
}

void poll_until(std::span<pollfd> fds, Deadline until) {
  const Duration length = until ? std::max(*until - monotonic_now(), Duration{}) : Duration{};
  const timespec timeout{length / 1s, (length % 1s) / 1ns};
  ppoll(fds.data(), fds.size(), until ? &timeout : nullptr, nullptr);
}

std::thread start_thread(const char* name, std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  // A window may be paged by it.
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const auto restore = [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restorer(&before, restore);
  try {
    std::thread thread([body = std::move(body)] {
      // A thread's first throw allocates the C++ runtime's state for it, and the loader ends the
      // process if that fails. So it is allocated now, or std::bad_alloc could never be caught.
      [[maybe_unused]] const volatile int pending = std::uncaught_exceptions();
      body();
    });
    pthread_setname_np(thread.native_handle(), name);
    return thread;
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "starting the device's thread");
  }
}

}  // namespace softub
