// Initialisation, devices and contexts, and the functions by which tests steer the stand-in.
#include "driver.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <vector>

namespace {

std::atomic<bool> initialized, forked;
thread_local std::vector<Gpu*> context_stack;

// As in the real driver, the list ends at the first entry that names no device.
void find_gpus() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(visible ? visible : "0,1");
  for (std::string entry; std::getline(list, entry, ',') && (entry == "0" || entry == "1");) {
    const int ordinal = static_cast<int>(driver.gpus.size());
    driver.gpus[ordinal] = {ordinal, std::stoi(entry)};
  }
}

void require_context(const Gpu* context) {
  const auto is_it = [&](const auto& entry) { return &entry.second == context; };
  require(std::ranges::any_of(driver.gpus, is_it), INVALID_CONTEXT);
}

}  // namespace

Result call(Needs needs, const std::function<void()>& body) {
  // Before the lock, which a forked child may have inherited taken.
  if (!initialized || forked) return NOT_INITIALIZED;
  const std::lock_guard lock(driver.mutex);
  try {
    if (needs >= Needs::health) require(!driver.failed, ILLEGAL_ADDRESS);
    if (needs >= Needs::context) current_gpu();
    if (needs >= Needs::safe) refuse_during_capture();
    body();
    return SUCCESS;
  } catch (const Result error) {
    return error;
  }
}

Gpu& gpu_at(int ordinal) {
  require(driver.gpus.contains(ordinal), INVALID_DEVICE);
  return driver.gpus[ordinal];
}

Gpu& current_gpu() {
  require(!context_stack.empty(), INVALID_CONTEXT);
  return *context_stack.back();
}

void count(const std::string& counter, std::int64_t change) { driver.counters[counter] += change; }

EXPORT Result cuInit(unsigned flags) {
  if (flags != 0) return INVALID_VALUE;
  if (forked) return NOT_INITIALIZED;
  const std::lock_guard lock(driver.mutex);
  if (initialized) return SUCCESS;
  find_gpus();
  if (driver.gpus.empty()) return NO_DEVICE;
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  initialized = true;
  return SUCCESS;
}

EXPORT Result cuGetErrorName(int error, const char** name) {
  *name = error == SUCCESS ? "CUDA_SUCCESS" : nullptr;
#define X(known, value) \
  if (error == value) *name = "CUDA_ERROR_" #known;
  RESULTS(X)
#undef X
  return *name ? SUCCESS : INVALID_VALUE;
}

EXPORT Result cuDeviceGetCount(int* devices) {
  return call(Needs::init, [&] { *devices = static_cast<int>(driver.gpus.size()); });
}

EXPORT Result cuDeviceGet(int* device, int ordinal) {
  return call(Needs::init, [&] { *device = gpu_at(ordinal).ordinal; });
}

// Knows only CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM.
EXPORT Result cuDeviceGetAttribute(int* value, int attribute, int device) {
  return call(Needs::init, [&] {
    require(attribute == 91 && gpu_at(device).ordinal == device);
    *value = 1;
  });
}

EXPORT Result cuDeviceGetUuid_v2(char* uuid, int device) {
  return call(Needs::init, [&] {
    std::memcpy(uuid, "softub stand-in", 15);
    uuid[15] = static_cast<char>('0' + gpu_at(device).physical);
  });
}

EXPORT Result cuDevicePrimaryCtxRetain(Gpu** context, int device) {
  return call(Needs::health, [&] {
    *context = &gpu_at(device);
    (*context)->active = true;
  });
}

EXPORT Result cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return call(Needs::init, [&] {
    *flags = 0;
    *active = gpu_at(device).active;
  });
}

EXPORT Result cuCtxPushCurrent_v2(Gpu* context) {
  return call(Needs::init, [&] {
    require_context(context);
    context_stack.push_back(context);
  });
}

EXPORT Result cuCtxPopCurrent_v2(Gpu** context) {
  return call(Needs::init, [&] {
    Gpu& popped = current_gpu();
    if (context) *context = &popped;
    context_stack.pop_back();
  });
}

EXPORT Result cuCtxSetCurrent(Gpu* context) {
  return call(Needs::init, [&] {
    if (context) require_context(context);
    if (!context_stack.empty()) context_stack.pop_back();
    if (context) context_stack.push_back(context);
  });
}

EXPORT Result cuCtxGetCurrent(Gpu** context) {
  return call(Needs::init,
              [&] { *context = context_stack.empty() ? nullptr : context_stack.back(); });
}

// Returns the setting's earlier value.
EXPORT std::int64_t standin_set(const char* setting, std::int64_t value) {
  const std::lock_guard lock(driver.mutex);
  std::swap(driver.settings.at(setting), value);
  return value;
}

EXPORT void standin_fail() {
  const std::lock_guard lock(driver.mutex);
  driver.failed = true;
}

EXPORT void standin_reset_peak() {
  const std::lock_guard lock(driver.mutex);
  driver.counters["peak_locked_bytes"] = driver.counters["locked_bytes"];
}

// A name and a value on each line.
EXPORT const char* standin_counters() {
  thread_local std::string text;
  const std::lock_guard lock(driver.mutex);
  text.clear();
  for (const auto& [name, value] : driver.counters) {
    text += name + " " + std::to_string(value) + "\n";
  }
  return text.c_str();
}
