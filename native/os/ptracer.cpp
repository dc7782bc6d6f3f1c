#include "os/ptracer.hpp"

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace softub {
namespace {

constexpr std::size_t max_ancestors = 256;

// The process and then its ancestors, for as long as they are this user's.
std::vector<pid_t> own_lineage(pid_t pid) {
  std::vector<pid_t> lineage;
  while (pid > 0 && lineage.size() < max_ancestors) {
    const std::string path = "/proc/" + std::to_string(pid) + "/status";
    const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
    pid_t parent = 0;
    auto uid = static_cast<uid_t>(-1);
    std::array<char, 256> row{};
    while (file && std::fgets(row.data(), row.size(), file.get()) != nullptr) {
      const std::string_view text(row.data());
      if (text.starts_with("PPid:")) parent = static_cast<pid_t>(std::strtol(&row[5], nullptr, 10));
      if (!text.starts_with("Uid:")) continue;
      // The effective one follows the real one.
      char* effective = nullptr;
      std::strtoul(&row[4], &effective, 10);
      uid = static_cast<uid_t>(std::strtoul(effective, nullptr, 10));
      break;
    }
    if (uid != geteuid()) break;
    lineage.push_back(std::exchange(pid, parent));
  }
  return lineage;
}

}  // namespace

bool permit_ptracer(pid_t peer) {
  // This process's id above the one that it has permitted, since a forked child inherits no
  // permission. If two devices race, one peer loses its own, and falls back to packets.
  static std::atomic<std::uint64_t> permitted{0};
  const auto self = static_cast<std::uint64_t>(getpid());
  const std::uint64_t before = permitted.load();
  const std::vector<pid_t> earlier =
      own_lineage(before >> 32 == self ? static_cast<pid_t>(before) : 0);
  pid_t chosen = peer;
  if (!earlier.empty()) {
    const std::vector<pid_t> lineage = own_lineage(peer);
    const auto common = std::ranges::find_first_of(lineage, earlier);
    chosen = common != lineage.end() ? *common : 0;
  }
  if (chosen <= 0 || prctl(PR_SET_PTRACER, static_cast<unsigned long>(chosen), 0, 0, 0) != 0) {
    return false;
  }
  permitted = self << 32 | static_cast<std::uint32_t>(chosen);
  return true;
}

}  // namespace softub
