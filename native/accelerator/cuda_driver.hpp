// The part of CUDA's driver API that softub calls, declared here so that a build needs no toolkit.
#pragma once

#include <cstddef>
#include <cstdint>

namespace softub::cuda {

using Result = int;
using Pointer = std::uint64_t;
// A context, stream, event, module or function.
using Handle = void*;

inline constexpr Result success = 0;
inline constexpr Result invalid_value = 1;
inline constexpr Result out_of_memory = 2;
inline constexpr Result invalid_handle = 400;
inline constexpr Result not_ready = 600;
inline constexpr Result capture_implicit = 906;

// Flags.
inline constexpr unsigned stream_non_blocking = 1;
inline constexpr unsigned event_disable_timing = 2;
inline constexpr unsigned host_portable = 1;
inline constexpr unsigned host_mapped = 2;
inline constexpr unsigned host_read_only = 8;
inline constexpr unsigned ipc_lazy_peer_access = 1;
inline constexpr int capture_mode_relaxed = 2;
inline constexpr int access_in_stream_order = 1;
// The driver takes it for the highest that there is.
inline constexpr int top_priority = -100;
// An attribute of a device.
inline constexpr int can_use_registered_host_pointers = 91;

enum Attribute : int {
  memory_type = 2,
  is_managed = 8,
  device_ordinal = 9,
  range_start = 11,
  range_size = 12
};
enum MemoryType : unsigned { host_memory = 1, device_memory = 2 };

struct IpcHandle {
  std::byte bytes[64];  // NOLINT(modernize-avoid-c-arrays): it is passed to C by value
};

struct CopyAttributes {
  int source_access_order;
  int location_hints[4];  // NOLINT(modernize-avoid-c-arrays)
  unsigned flags;
};

// Each with its parameters. All return a Result.
#define SOFTUB_CUDA_CALLS(X)                                                                      \
  X(cuInit, unsigned)                                                                             \
  X(cuGetErrorName, Result, const char**)                                                         \
  X(cuGetProcAddress_v2, const char*, void**, int, std::uint64_t, int*)                           \
  X(cuDeviceGetCount, int*)                                                                       \
  X(cuDeviceGet, int*, int)                                                                       \
  X(cuDeviceGetAttribute, int*, int, int)                                                         \
  X(cuDeviceGetUuid_v2, void*, int)                                                               \
  X(cuDevicePrimaryCtxRetain, Handle*, int)                                                       \
  X(cuDevicePrimaryCtxGetState, int, unsigned*, int*)                                             \
  X(cuCtxPushCurrent_v2, Handle)                                                                  \
  X(cuCtxPopCurrent_v2, Handle*)                                                                  \
  X(cuCtxSynchronize, void)                                                                       \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                      \
  X(cuPointerGetAttributes, unsigned, Attribute*, void**, Pointer)                                \
  X(cuMemGetAddressRange_v2, Pointer*, std::size_t*, Pointer)                                     \
  X(cuMemGetInfo_v2, std::size_t*, std::size_t*)                                                  \
  X(cuMemAlloc_v2, Pointer*, std::size_t)                                                         \
  X(cuMemFree_v2, Pointer)                                                                        \
  X(cuMemsetD8Async, Pointer, unsigned char, std::size_t, Handle)                                 \
  X(cuMemHostAlloc, void**, std::size_t, unsigned)                                                \
  X(cuMemFreeHost, void*)                                                                         \
  X(cuMemHostRegister_v2, void*, std::size_t, unsigned)                                           \
  X(cuMemHostUnregister, void*)                                                                   \
  X(cuIpcGetMemHandle, IpcHandle*, Pointer)                                                       \
  X(cuIpcOpenMemHandle_v2, Pointer*, IpcHandle, unsigned)                                         \
  X(cuIpcCloseMemHandle, Pointer)                                                                 \
  X(cuModuleLoadData, Handle*, const void*)                                                       \
  X(cuModuleGetFunction, Handle*, Handle, const char*)                                            \
  X(cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    Handle, void**, void**)                                                                       \
  X(cuStreamCreateWithPriority, Handle*, unsigned, int)                                           \
  X(cuStreamDestroy_v2, Handle)                                                                   \
  X(cuStreamIsCapturing, Handle, int*)                                                            \
  X(cuStreamQuery, Handle)                                                                        \
  X(cuStreamSynchronize, Handle)                                                                  \
  X(cuEventCreate, Handle*, unsigned)                                                             \
  X(cuEventDestroy_v2, Handle)                                                                    \
  X(cuEventRecord, Handle, Handle)                                                                \
  X(cuEventQuery, Handle)                                                                         \
  X(cuEventSynchronize, Handle)                                                                   \
  X(cuMemcpyAsync, Pointer, Pointer, std::size_t, Handle)

struct Calls {
#define SOFTUB_DECLARE(name, ...) Result (*name)(__VA_ARGS__) = nullptr;
  SOFTUB_CUDA_CALLS(SOFTUB_DECLARE)
#undef SOFTUB_DECLARE

  // As CUDA 12.8 brought it. Null with an older driver.
  static constexpr int batch_version = 12080;
  Result (*cuMemcpyBatchAsync)(Pointer*, Pointer*, std::size_t*, std::size_t, CopyAttributes*,
                               std::size_t*, std::size_t, std::size_t*, Handle) = nullptr;
};

}  // namespace softub::cuda
