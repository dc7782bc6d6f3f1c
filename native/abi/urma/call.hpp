// How a URMA function refuses: code throws a Refusal, and the exported function logs it and turns
// it into that function's kind of return value.
#pragma once

#include <cerrno>
#include <string>
#include <system_error>

#include "device/error.hpp"
#include "urma_api.h"

#define SOFTUB_EXPORT extern "C" __attribute__((visibility("default")))

namespace softub::urma {

struct Refusal : std::runtime_error {
  Refusal(urma_status_t code, const std::string& why) : std::runtime_error(why), status(code) {}
  urma_status_t status;
};

[[noreturn]] inline void refuse(const std::string& why, urma_status_t status = URMA_EINVAL) {
  throw Refusal(status, why);
}

inline void require(bool condition, const char* why, urma_status_t status = URMA_EINVAL) {
  if (!condition) refuse(why, status);
}

template <typename T>
T& given(T* pointer, const char* name) {
  if (pointer == nullptr) refuse(std::string(name) + " is NULL");
  return *pointer;
}

inline void require_range(const char* field, std::uint64_t value, std::uint64_t least,
                          std::uint64_t most) {
  if (value >= least && value <= most) return;
  refuse(std::string(field) + " is " + std::to_string(value) + "; it must be from " +
         std::to_string(least) + " to " + std::to_string(most));
}

void log(urma_vlog_level_t level, const char* function, const std::string& message);
// Call in a catch block. Logs the exception and gives its status.
urma_status_t report_exception(const char* function);

// The hardware's data path makes no system call, so programs take any errno after a poll or a post
// for a failure. Ours leaves EAGAIN there each time it finds a socket empty.
class KeepErrno {
 public:
  KeepErrno() = default;
  KeepErrno(const KeepErrno&) = delete;
  KeepErrno& operator=(const KeepErrno&) = delete;
  ~KeepErrno() { errno = saved_; }

 private:
  int saved_ = errno;
};

// A thread that is cancelled in a system call made here would unwind with a device's lock held.
class DeferCancellation {
 public:
  DeferCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  DeferCancellation(const DeferCancellation&) = delete;
  DeferCancellation& operator=(const DeferCancellation&) = delete;
  ~DeferCancellation() { pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = PTHREAD_CANCEL_ENABLE;
};

// Gives 0 or a positive status.
template <typename Body>
urma_status_t status_call(const char* function, Body body) noexcept {
  const DeferCancellation deferred;
  try {
    const KeepErrno keep;
    body();
    return URMA_SUCCESS;
  } catch (const std::exception&) {
    return report_exception(function);
  }
}

// Gives what `body` returns, or `failure` with errno set.
template <typename Result, typename Body>
Result value_call(const char* function, Result failure, Body body) noexcept {
  const DeferCancellation deferred;
  try {
    const KeepErrno keep;
    return body();
  } catch (const std::exception&) {
    const urma_status_t status = report_exception(function);
    errno = status == URMA_FAIL ? EIO : status;
    return failure;
  }
}

template <typename Body>
auto pointer_call(const char* function, Body body) noexcept {
  return value_call(function, decltype(body()){}, body);
}

// Memory that the program releases with free(), directly or not.
template <typename T>
T* allocate(std::size_t count = 1) {
  auto* memory = static_cast<T*>(std::calloc(count, sizeof(T)));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

}  // namespace softub::urma
