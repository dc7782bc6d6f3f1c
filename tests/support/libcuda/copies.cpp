// Copies, which read their source and write their destination only when their turn comes.
#include <cstring>
#include <string_view>
#include <vector>

#include "memory.hpp"

namespace {

enum SourceAccess : int { kInStreamOrder = 1, kDuringCall, kAnyTime };

struct CopyAttributes {
  SourceAccess source_access;
  int location_hints[4];
  unsigned flags;
};

struct Copy {
  Copy(Address to, Address from, std::size_t size)
      : to(resolve(to, size, true)), from(resolve(from, size, false)), size(size) {}

  void read_source_now() {
    const auto staged = std::make_shared<std::vector<std::byte>>(from.bytes, from.bytes + size);
    from = {from.kind, staged->data(), staged};
  }

  Span to, from;
  std::size_t size;
};

void enqueue_copies(StreamHandle stream, std::vector<Copy> copies) {
  for (const Copy& copy : copies) {
    const std::string way = copy.from.kind + "_to_" + copy.to.kind;
    count("copies");
    count(way + "_copies");
    count(way + "_bytes", copy.size);
  }
  auto& left = driver.settings["copies_until_failure"];
  if (left >= 0 && left-- == 0) return enqueue(stream, standin_fail);
  enqueue(stream, [copies = std::move(copies)] {
    // A batch has no order, so this one goes backwards.
    for (auto copy = copies.rbegin(); copy != copies.rend(); ++copy) {
      std::memmove(copy->to.bytes, copy->from.bytes, copy->size);
    }
  });
}

// cuMemcpyBatchAsync as CUDA 12.8 has it.
Result copy_batch(const Address* to, const Address* from, const std::size_t* sizes,
                  std::size_t copy_count, const CopyAttributes* attributes,
                  const std::size_t* first_copies, std::size_t attribute_count,
                  std::size_t* failed_copy, StreamHandle stream) {
  return call(Needs::context, [&] {
    require(failed_copy);
    *failed_copy = SIZE_MAX;
    require(stream > kLegacyStream && attribute_count > 0 && first_copies[0] == 0);
    for (std::size_t i = 1; i < attribute_count; ++i) {
      require(first_copies[i] > first_copies[i - 1]);
    }
    require(first_copies[attribute_count - 1] < copy_count);
    std::vector<Copy> copies;
    for (std::size_t i = 0, attribute = 0; i < copy_count; ++i) {
      *failed_copy = i;
      if (attribute + 1 < attribute_count && first_copies[attribute + 1] == i) ++attribute;
      const SourceAccess access = attributes[attribute].source_access;
      require(access >= kInStreamOrder && access <= kAnyTime && sizes[i] != 0);
      copies.emplace_back(to[i], from[i], sizes[i]);
      if (access == kDuringCall) copies.back().read_source_now();
    }
    *failed_copy = SIZE_MAX;
    count("batch_calls");
    enqueue_copies(stream, std::move(copies));
  });
}

}  // namespace

// With pageable memory, or between two places in host memory, the call waits for its stream.
// Even then, bytes for the device have only been staged when it returns.
EXPORT Result cuMemcpyAsync(Address to, Address from, std::size_t size, StreamHandle stream) {
  return call(Needs::context, [&] {
    if (size == 0) return;
    Copy copy(to, from, size);
    const bool synchronous =
        copy.to.kind == "pageable" || (!copy.to.on_device() && !copy.from.on_device());
    if (copy.from.kind == "pageable" && !synchronous) {
      synchronize(stream);
      copy.read_source_now();
    }
    count("copy_calls");
    enqueue_copies(stream, {copy});
    if (synchronous) synchronize(stream);
  });
}

EXPORT Result cuMemsetD8Async(Address to, unsigned char value, std::size_t size,
                              StreamHandle stream) {
  return call(Needs::context, [&] {
    if (size == 0) return;
    const Span span = resolve(to, size, true);
    require(span.kind != "pageable");
    enqueue(stream, [=] { std::memset(span.bytes, value, size); });
  });
}

// There is no compiler here, so softub's one kernel is known by its name, and its copies are made
// as a batch's are. Only a real GPU runs its text.
EXPORT Result cuModuleLoadData(const char** module, const char* text) {
  return call(Needs::safe, [&] {
    require(driver.settings["has_compiler"] != 0, JIT_COMPILER_NOT_FOUND);
    *module = text;
  });
}

EXPORT Result cuModuleGetFunction(const void** function, const char* module, const char* name) {
  return call(Needs::context, [&] {
    require(std::string_view(name) == "softub_copy" && std::strstr(module, name), NOT_FOUND);
    *function = &current_gpu();
  });
}

EXPORT Result cuLaunchKernel(const void* function, unsigned copy_count, unsigned blocks, unsigned,
                             unsigned threads, unsigned, unsigned, unsigned, StreamHandle stream,
                             void** parameters, void**) {
  struct List {
    Address to[200], from[200];
    std::uint32_t sizes[200];
  };
  return call(Needs::context, [&] {
    require(function == &current_gpu(), INVALID_HANDLE);
    require(copy_count >= 1 && copy_count <= 200 && blocks >= 1 && blocks < 65536 &&
            threads <= 1024);
    const List& list = *static_cast<const List*>(parameters[0]);
    std::vector<Copy> copies;
    count("kernel_calls");
    for (unsigned i = 0; i < copy_count; ++i) {
      // Unlike the driver's copies, a kernel goes on from one allocation into its neighbour.
      for (std::size_t done = 0, size = 0; done < list.sizes[i]; done += size) {
        size = list.sizes[i] - done;
        for (const Address end : {list.to[i] + done, list.from[i] + done}) {
          const Range* range = overlapping(ranges, end);
          if (range == nullptr) return enqueue(stream, standin_fail);
          size = std::min(size, range->base + range->size - end);
        }
        copies.emplace_back(list.to[i] + done, list.from[i] + done, size);
      }
    }
    enqueue_copies(stream, std::move(copies));
  });
}

// Knows only the batch call: the others are found with dlsym.
EXPORT Result cuGetProcAddress_v2(const char* symbol, void** function, int version,
                                  std::uint64_t /*flags*/, int* status) {
  const std::lock_guard lock(driver.mutex);
  const std::int64_t old_answer = driver.settings["batch_lookup_result"];
  const bool known = std::string_view(symbol) == "cuMemcpyBatchAsync" && old_answer < 0;
  const bool found = known && version >= 12080 && version < 13000;
  *function = found ? reinterpret_cast<void*>(copy_batch) : nullptr;
  if (status) *status = found ? 0 : known ? 2 : 1;
  return old_answer < 0 ? SUCCESS : static_cast<Result>(old_answer);
}
