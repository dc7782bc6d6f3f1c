#include "device/config/text.hpp"

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

#include "device/config/size.hpp"
#include "device/error.hpp"

namespace softub {
namespace {

std::string trimmed(const std::string& text) {
  constexpr const char* space = " \t\r\n";
  const std::size_t first = text.find_first_not_of(space);
  return first == std::string::npos ? ""
                                    : text.substr(first, text.find_last_not_of(space) - first + 1);
}

}  // namespace

void reject(const std::string& why, const std::string& cause) {
  throw Error(Error::setting, why, cause);
}

std::string quoted(const std::string& text) {
  constexpr std::size_t shown = 120;
  constexpr const char* digits = "0123456789abcdef";
  std::string result = "'";
  for (const unsigned char c : text.substr(0, shown)) {
    if (c >= ' ' && c <= '~') {
      result += static_cast<char>(c);
    } else {
      result += {'\\', 'x', digits[c >> 4], digits[c & 15]};
    }
  }
  return result + (text.size() > shown ? "...'" : "'");
}

std::string hex_of(Eid eid) {
  std::array<char, 33> digits{};
  std::snprintf(digits.data(), digits.size(), "%016" PRIx64 "%016" PRIx64, eid.high, eid.low);
  return digits.data();
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    parts.push_back(trimmed(text.substr(start, end - start)));
    start = end + 1;
  }
  return parts;
}

std::map<std::string, std::string> parse_pairs(const std::string& text, const char* example) {
  std::map<std::string, std::string> pairs;
  for (const std::string& item : split(text, ',')) {
    if (item.empty()) continue;
    const std::vector<std::string> sides = split(item, '=');
    if (sides.size() != 2) {
      reject(quoted(item) + " is not name=value; write them with commas between, as in " + example);
    }
    if (!pairs.emplace(sides[0], sides[1]).second) reject(quoted(sides[0]) + " is given twice");
  }
  return pairs;
}

Duration parse_duration(const std::string& what, const std::string& text) {
  constexpr std::array<std::pair<std::string_view, double>, 4> units = {
      {{"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}}};
  if (text == "0") return {};
  for (const auto& [unit, scale] : units) {
    if (!text.ends_with(unit)) continue;
    const auto count = parse_number<double>(trimmed(text.substr(0, text.size() - unit.size())));
    if (count && *count >= 0 && *count * scale <= 24 * 3600) {
      return std::chrono::round<Duration>(std::chrono::duration<double>(*count * scale));
    }
    break;
  }
  reject(what + " must be a time from 0 to a day, such as 200us, 5ms or 2s, not " + quoted(text));
}

std::uint64_t parse_size(const std::string& text) {
  const std::optional<std::uint64_t> size = SizeReader::read(text);
  if (!size || *size > 1ULL << 62) reject("give a number of bytes, such as 1048576 or 64GiB");
  return *size;
}

void read_setting(const std::string& name, const std::string& text, const Apply& apply,
                  Case letters) {
  try {
    if (text.size() > max_setting_size) reject("it is longer than 4096 characters");
    if (text.find('\0') != std::string::npos) reject("it has a NUL character");
    std::string clean = trimmed(text);
    if (letters == Case::lower) {
      std::ranges::transform(clean, clean.begin(), [](unsigned char c) { return std::tolower(c); });
    }
    if (!clean.empty()) apply(clean);
  } catch (const Error& error) {
    reject(name + "=" + quoted(text) + ": " + error.what(), error.cause);
  }
}

void read_variable(const std::string& name, const Apply& apply, Case letters) {
  std::string variable = "SOFTUB_";
  for (const unsigned char c : name) variable += static_cast<char>(std::toupper(c));
  if (const char* text = std::getenv(variable.c_str()))
    read_setting(variable, text, apply, letters);
}

}  // namespace softub
