#include "os/rebinding.hpp"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <string_view>

namespace softub {
namespace {

#if defined(__aarch64__)
constexpr std::uint32_t call_slot = R_AARCH64_JUMP_SLOT;
constexpr std::uint32_t address_slot = R_AARCH64_GLOB_DAT;
#else
constexpr std::uint32_t call_slot = R_X86_64_JUMP_SLOT;
constexpr std::uint32_t address_slot = R_X86_64_GLOB_DAT;
#endif

std::uintptr_t start_of_page(std::uintptr_t address) { return address - address % getpagesize(); }

}  // namespace

// A loaded ELF object.
class Rebinding::Object {
 public:
  explicit Object(const dl_phdr_info& info)
      : base_(info.dlpi_addr), segments_(info.dlpi_phdr, info.dlpi_phnum) {}

  void find_slots(std::span<const Function> functions, std::vector<Edit>& edits) const {
    const auto relocations = [&](int start, int size) {
      return std::span(table<Elf64_Rela>(start), entry(size) / sizeof(Elf64_Rela));
    };
    // Most are relative, and those come first.
    for (const auto part : {relocations(DT_JMPREL, DT_PLTRELSZ),
                            relocations(DT_RELA, DT_RELASZ).subspan(entry(DT_RELACOUNT))}) {
      for (const Elf64_Rela& relocation : part) {
        const std::uint32_t type = ELF64_R_TYPE(relocation.r_info);
        if (type != call_slot && type != address_slot) continue;
        auto* slot = reinterpret_cast<std::uintptr_t*>(base_ + relocation.r_offset);
        for (const Function& function : functions) consider(slot, 0, function, edits);
      }
    }
  }

  void find_symbols(const Function& function, std::vector<Edit>& edits) const {
    const auto* header = table<std::uint32_t>(DT_GNU_HASH);
    if (header == nullptr) return;
    const std::uint32_t bucket_count = header[0];
    const std::uint32_t first_hashed = header[1];
    const std::uint32_t* buckets = header + 4 + std::size_t{2} * header[2];
    const std::uint32_t* hashes = buckets + bucket_count;
    std::uint32_t hash = 5381;
    for (const unsigned char letter : std::string_view(function.name)) hash = hash * 33 + letter;
    // An odd hash ends a bucket.
    for (std::uint32_t index = buckets[hash % bucket_count]; index != 0; ++index) {
      consider(&table<Elf64_Sym>(DT_SYMTAB)[index].st_value, base_, function, edits);
      if (hashes[index - first_hashed] % 2 != 0) break;
    }
  }

 private:
  std::uintptr_t entry(Elf64_Sxword tag) const {
    for (const Elf64_Phdr& segment : segments_) {
      if (segment.p_type != PT_DYNAMIC) continue;
      const auto* each = reinterpret_cast<const Elf64_Dyn*>(base_ + segment.p_vaddr);
      for (; each->d_tag != DT_NULL; ++each) {
        if (each->d_tag == tag) return each->d_un.d_val;
      }
    }
    return 0;
  }

  // The loader has added the base to these in some objects, and not in others.
  template <typename T>
  T* table(Elf64_Sxword tag) const {
    const std::uintptr_t address = entry(tag);
    return reinterpret_cast<T*>(address != 0 && address < base_ ? base_ + address : address);
  }

  // The word holds an address, less `origin`.
  void consider(std::uintptr_t* word, std::uintptr_t origin, const Function& function,
                std::vector<Edit>& edits) const {
    if (*word + origin != reinterpret_cast<std::uintptr_t>(function.original)) return;
    edits.push_back({word, *word, reinterpret_cast<std::uintptr_t>(function.replacement) - origin,
                     protection_at(reinterpret_cast<std::uintptr_t>(word))});
  }

  int protection_at(std::uintptr_t address) const {
    int protection = PROT_READ;
    for (const Elf64_Phdr& segment : segments_) {
      const std::uintptr_t begin = base_ + segment.p_vaddr;
      const std::uintptr_t end = begin + segment.p_memsz;
      if (address < begin || address >= end) continue;
      if (segment.p_type == PT_GNU_RELRO && address < start_of_page(end)) return PROT_READ;
      if (segment.p_type != PT_LOAD) continue;
      if ((segment.p_flags & PF_W) != 0) protection |= PROT_WRITE;
      if ((segment.p_flags & PF_X) != 0) protection |= PROT_EXEC;
    }
    return protection;
  }

  std::uintptr_t base_;
  std::span<const Elf64_Phdr> segments_;
};

void Rebinding::plan(std::span<const Function> functions) {
  bool is_first = true;
  auto visit = [&](const dl_phdr_info& info) {
    if (is_first) {
      if (loads_and_unloads_ == info.dlpi_adds + info.dlpi_subs) return 1;
      loads_and_unloads_ = info.dlpi_adds + info.dlpi_subs;
      edits_.clear();
      is_first = false;
    }
    const Object object(info);
    for (const Function& function : functions) object.find_symbols(function, edits_);
    object.find_slots(functions, edits_);
    return 0;
  };
  dl_iterate_phdr([](dl_phdr_info* info, std::size_t /*size*/,
                     void* call) { return (*static_cast<decltype(visit)*>(call))(*info); },
                  &visit);
}

void Rebinding::apply() const {
  for (Edit edit : edits_) {
    void* page =
        reinterpret_cast<void*>(start_of_page(reinterpret_cast<std::uintptr_t>(edit.word)));
    // This also fails if the object has been unloaded since.
    if (mprotect(page, 1, edit.protection | PROT_WRITE) != 0) continue;
    std::atomic_ref(*edit.word).compare_exchange_strong(edit.before, edit.after);
    if ((edit.protection & PROT_WRITE) == 0) mprotect(page, 1, edit.protection);
  }
}

}  // namespace softub
