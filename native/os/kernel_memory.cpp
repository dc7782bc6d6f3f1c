// The linker sends this library's mmap and its kin here, and so straight to the kernel. The preload
// shim would otherwise take what a window does to its own pages for a program's misuse of OBMM
// memory, and make the device's threads wait for its lock.
#include <sys/syscall.h>
#include <unistd.h>

#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,cert-dcl*)
#pragma GCC visibility push(hidden)
extern "C" {

void* __wrap_mmap(void* at, std::size_t size, int protection, int flags, int fd, off_t offset) {
  return reinterpret_cast<void*>(
      syscall(SYS_mmap, at, size, long{protection}, long{flags}, long{fd}, offset));
}

int __wrap_munmap(void* at, std::size_t size) {
  return static_cast<int>(syscall(SYS_munmap, at, size));
}

int __wrap_mprotect(void* at, std::size_t size, int protection) {
  return static_cast<int>(syscall(SYS_mprotect, at, size, long{protection}));
}

int __wrap_madvise(void* at, std::size_t size, int advice) {
  return static_cast<int>(syscall(SYS_madvise, at, size, long{advice}));
}

// The kernel reads `to` only where the flags say that the caller gave it.
void* __wrap_mremap(void* at, std::size_t size, std::size_t new_size, int flags, void* to) {
  return reinterpret_cast<void*>(syscall(SYS_mremap, at, size, new_size, long{flags}, to));
}
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,cert-dcl*)
