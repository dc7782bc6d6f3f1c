#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace softub {

// Sends the process's calls of some library functions elsewhere, as LD_PRELOAD would have. It edits
// the slots that are bound already, and each function's symbol, by which lazy binding, dlsym() and
// objects that are loaded later find it.
class Rebinding {
 public:
  struct Function {
    const char* name;
    void* original;
    void* replacement;
  };

  // Finds what to edit, unless the same objects are loaded as last time. It takes a lock of the
  // loader's, which a forked child may find held for ever.
  void plan(std::span<const Function> functions);
  // It takes no lock, and skips what the kernel will not make writable.
  void apply() const;

 private:
  class Object;
  struct Edit {
    std::uintptr_t* word;
    std::uintptr_t before;
    std::uintptr_t after;
    int protection;
  };

  std::vector<Edit> edits_;
  std::uint64_t loads_and_unloads_ = 0;
};

}  // namespace softub
