// Reading settings as people type them.
#pragma once

#include <charconv>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "protocol/base/time.hpp"
#include "protocol/packet/packet.hpp"

namespace softub {

inline constexpr std::size_t max_setting_size = 4096;

// Throws Error::setting.
[[noreturn]] void reject(const std::string& why, const std::string& cause = {});

// In quotes, shortened, and with anything unprintable escaped.
std::string quoted(const std::string& text);

// Its 32 hexadecimal digits.
std::string hex_of(Eid eid);
// The parts, each without the white space around it.
std::vector<std::string> split(const std::string& text, char separator);

// Reads "key=value,key=value". `example` shows the form when it is not kept.
std::map<std::string, std::string> parse_pairs(const std::string& text, const char* example);

// A number with a unit, such as "2ms", up to a day.
Duration parse_duration(const std::string& what, const std::string& text);

// A number of bytes, with or without a unit such as MiB or GB.
std::uint64_t parse_size(const std::string& text);

template <typename T>
std::optional<T> parse_number(const std::string& text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value)
                                                                  : std::nullopt;
}

// Calls apply() with `text` trimmed, unless that leaves nothing. What apply()
// rejects is reported with the setting's name and text.
using Apply = std::function<void(const std::string&)>;
enum class Case : std::uint8_t { lower, kept };
void read_setting(const std::string& name, const std::string& text, const Apply& apply,
                  Case letters = Case::lower);
// The same for the environment variable SOFTUB_<NAME>.
void read_variable(const std::string& name, const Apply& apply, Case letters = Case::lower);

}  // namespace softub
