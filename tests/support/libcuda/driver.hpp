// A stand-in for NVIDIA's libcuda.so.1, for machines with no GPU. Wherever the documentation leaves
// the driver a choice, it makes the one that is least convenient for its caller.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

#define RESULTS(X)                       \
  X(INVALID_VALUE, 1)                    \
  X(OUT_OF_MEMORY, 2)                    \
  X(NOT_INITIALIZED, 3)                  \
  X(NO_DEVICE, 100)                      \
  X(INVALID_DEVICE, 101)                 \
  X(INVALID_CONTEXT, 201)                \
  X(JIT_COMPILER_NOT_FOUND, 221)         \
  X(INVALID_HANDLE, 400)                 \
  X(ILLEGAL_STATE, 401)                  \
  X(NOT_FOUND, 500)                      \
  X(NOT_READY, 600)                      \
  X(ILLEGAL_ADDRESS, 700)                \
  X(HOST_MEMORY_ALREADY_REGISTERED, 712) \
  X(HOST_MEMORY_NOT_REGISTERED, 713)     \
  X(STREAM_CAPTURE_UNSUPPORTED, 900)     \
  X(STREAM_CAPTURE_INVALIDATED, 901)     \
  X(STREAM_CAPTURE_IMPLICIT, 906)        \
  X(CAPTURED_EVENT, 907)                 \
  X(STREAM_CAPTURE_WRONG_THREAD, 908)

enum Result : int {
  SUCCESS = 0,
#define X(name, value) name = value,
  RESULTS(X)
#undef X
};

using Address = std::uint64_t;

// A device and its primary context.
struct Gpu {
  int ordinal;
  // Its number before CUDA_VISIBLE_DEVICES, on which all processes agree.
  int physical;
  bool active = false;
  std::size_t used = 0;
};

// One lock guards everything. Nothing is destroyed at exit, since streams may still be running.
struct Driver {
  std::mutex mutex;
  bool failed = false;
  std::map<int, Gpu> gpus;
  std::map<std::string, std::int64_t> counters;
  // tests/support/standin.py says what these mean.
  std::map<std::string, std::int64_t> settings{
      {"device_bytes", 4LL << 30}, {"pinned_bytes", 4LL << 30},  {"delay_us", 300},
      {"has_compiler", 1},         {"copies_until_failure", -1}, {"batch_lookup_result", -1}};
};
inline Driver& driver = *new Driver;

// driver.cpp

inline void require(bool condition, Result otherwise = INVALID_VALUE) {
  if (!condition) throw otherwise;
}

// What a call needs. Each includes those before it. A `safe` one is refused during a capture.
enum class Needs { init, health, context, safe };

// Runs `body` under the lock, and returns the Result that it throws.
Result call(Needs needs, const std::function<void()>& body);
Gpu& gpu_at(int ordinal);
Gpu& current_gpu();
void count(const std::string& counter, std::int64_t change = 1);
// Makes the context fail for good, as a kernel's illegal access does. It takes the lock.
EXPORT void standin_fail();

// streams.cpp

struct Stream;
using StreamHandle = std::uintptr_t;
inline constexpr StreamHandle kLegacyStream = 1, kPerThreadStream = 2;

// `work` runs without the lock, and never once the context has failed.
void enqueue(StreamHandle stream, std::function<void()> work);
// These two let go of the lock while they wait.
void synchronize(StreamHandle stream);
void synchronize_all();
void refuse_during_capture();

// memory.cpp

// Where the CPU can reach a range of the unified address space.
struct Span {
  // "device", "imported", "pinned", "registered" or "pageable".
  std::string kind;
  std::byte* bytes;
  // Keeps `bytes` mapped.
  std::shared_ptr<void> owner;

  bool on_device() const { return kind == "device" || kind == "imported"; }
};

Span resolve(Address address, std::size_t size, bool storing);
