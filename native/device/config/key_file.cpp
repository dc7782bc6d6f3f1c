#include "device/config/key_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "device/config/text.hpp"
#include "device/error.hpp"
#include "os/system.hpp"

namespace softub {
namespace {

constexpr std::size_t max_key_file = 4096;
constexpr std::uint64_t least_rekey = 1 << 20;
// Under 2^32 blocks and packets, which keeps GCM far from its limits.
constexpr std::uint64_t most_rekey = 64ULL << 30;
constexpr std::size_t secret_digits = 2 * sizeof(Secret::bytes);
constexpr const char* copy_again = "; copy the file that `softub keygen` made again";

bool is_hex(unsigned char c) { return std::isxdigit(c) != 0; }

std::map<std::string, std::string> key_fields(std::string_view file) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  constexpr std::string_view no_break_space = "\xC2\xA0";
  if (file.find('\0') != file.npos)
    reject("it is not plain text; if it is UTF-16, save it as UTF-8");
  std::string text(file.substr(file.starts_with(byte_order_mark) ? byte_order_mark.size() : 0));
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  // Editors and chat programs add these, and no name or value has any.
  std::erase_if(text, [](char c) { return c == '"' || c == '\''; });
  for (std::size_t at = 0; (at = text.find(no_break_space, at)) != text.npos;) {
    text[at] = text[at + 1] = ' ';
  }
  if (text.find('\n') == text.npos) std::ranges::replace(text, '\r', '\n');

  std::map<std::string, std::string> fields;
  int number = 0;
  for (const std::string& line : split(text, '\n')) {
    const std::string where = "line " + std::to_string(++number);
    const std::vector<std::string> sides = split(line.substr(0, line.find('#')), '=');
    if (sides == std::vector{std::string()}) continue;
    if (sides.size() != 2)
      reject(where + " is not name = value, as a fabric key's are" + copy_again);
    if (!fields.emplace(sides[0], sides[1]).second) reject(where + " repeats a name" + copy_again);
  }
  return fields;
}

std::string read_private_file(const std::string& path) {
  // Without blocking, in case it is a FIFO.
  const int opened = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (opened < 0) {
    const int error = errno;
    reject(std::string("cannot read it: ") + std::strerror(error) +
           (error == ENOENT ? "; copy the fabric's key here, or make one with `softub keygen`"
                            : "; let this user read it"));
  }
  const Fd file(opened);
  struct stat status{};
  checked(fstat(file.get(), &status), "reading a key file");
  if (!S_ISREG(status.st_mode)) reject("it is not a file; name the one that `softub keygen` made");
  if ((status.st_mode & (S_IROTH | S_IWOTH)) != 0) {
    reject("every user of this host may read or change it; run `chmod 600` on it");
  }
  std::string text(max_key_file + 1, '\0');
  text.resize(checked(::read(file.get(), text.data(), text.size()), "reading a key file"));
  if (text.size() > max_key_file) reject("it has over 4096 bytes, so it is not a fabric key");
  return text;
}

std::string absolute_path(const std::string& path) {
  if (path.starts_with('/')) return path;
  std::array<char, PATH_MAX> folder;
  checked(getcwd(folder.data(), folder.size()) != nullptr ? 0 : -1,
          "finding the key file's folder");
  return folder.data() + ("/" + path);
}

// An error about a setting quotes it, and this one may be the secret, or part of it, by mistake.
bool looks_like_a_secret(const std::string& setting) {
  const auto both_hex = [](char a, char) { return is_hex(a); };
  const auto run = std::ranges::search_n(setting, secret_digits / 4, '0', both_hex);
  return !run.empty() && setting.find('/') == setting.npos && access(setting.c_str(), F_OK) != 0;
}

}  // namespace

SharedKey parse_key(std::string_view text, const std::string& path) {
  std::map<std::string, std::string> fields = key_fields(text);
  const auto take = [&](const std::string& name) {
    auto field = fields.extract(name);
    if (!field) reject("it has no line for `" + name + "`, as a fabric key does" + copy_again);
    return field.mapped();
  };
  const auto version = parse_number<std::uint16_t>(take("version"));
  if (!version) reject(std::string("its version is not a whole number") + copy_again);
  if (version != 1) {
    reject("it has version " + std::to_string(*version) +
           ", and this softub reads version 1; upgrade softub");
  }

  const auto key = std::make_shared<FabricKey>();
  key->path = path;
  const std::string digits = take("secret");
  if (digits.size() != secret_digits || !std::ranges::all_of(digits, is_hex)) {
    reject(std::string("its secret is not 64 hexadecimal digits") + copy_again);
  }
  for (std::size_t i = 0; i < secret_digits; i += 2) {
    key->secret.bytes[i / 2] = static_cast<std::byte>(std::stoi(digits.substr(i, 2), nullptr, 16));
  }

  const std::string volume = take("rekey");
  try {
    key->rekey_bytes = parse_size(volume);
  } catch (const Error&) {
    key->rekey_bytes = 0;
  }
  if (key->rekey_bytes < least_rekey || key->rekey_bytes > most_rekey) {
    reject("rekey must be a size from 1MiB to 64GiB");
  }

  key->cipher_name = take("cipher");
  if (key->cipher_name != "aes-256-gcm" && key->cipher_name != "sm4-gcm") {
    reject("the cipher must be aes-256-gcm or sm4-gcm");
  }
  if (!fields.empty()) reject("it may have only version, cipher, rekey and secret");
  key->cipher = find_cipher(key->cipher_name.c_str());
  if (!key->cipher) {
    reject("this host's libcrypto, " + std::string(crypto_library()) + ", has no " +
           key->cipher_name + "; use an OpenSSL that has it, or a key with another cipher");
  }
  std::memcpy(&key->id, key->derive("id").bytes.data(), sizeof key->id);
  key->id |= 1;
  return key;
}

SharedKey read_key(const std::optional<std::string>& given) {
  const std::string name = given ? "key" : "SOFTUB_KEY";
  const char* variable = std::getenv("SOFTUB_KEY");
  const std::string setting = given.value_or(variable != nullptr ? variable : "");
  if (looks_like_a_secret(setting)) reject(name + " takes the path of a key file, not the secret");
  SharedKey key;
  const auto load = [&](const std::string& path) {
    const std::string text = read_private_file(path);
    key = parse_key(text, absolute_path(path));
  };
  read_setting(name, setting, load, Case::kept);
  return key;
}

}  // namespace softub
