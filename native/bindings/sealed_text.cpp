#include "bindings/sealed_text.hpp"

#include <openssl/evp.h>
#include <unistd.h>

#include "os/system.hpp"

namespace softub::python {
namespace {

constexpr std::string_view sealed_prefix = "softub-sealed-1-";
constexpr std::size_t message_salt_size = 32;
// Each message has a key of its own.
constexpr std::array<std::byte, gcm_iv_size> only_iv{};

ByteView bytes_of_text(std::string_view text) { return std::as_bytes(std::span(text)); }

Gcm cipher_for(const FabricKey& key, ByteView message) {
  return {key.cipher, key.derive("messages", message.first(message_salt_size))};
}

}  // namespace

std::string seal_text(const FabricKey& key, std::string_view place, std::string_view plain) {
  Bytes message(message_salt_size + plain.size() + icv_size);
  checked(getentropy(message.data(), message_salt_size), "reading the system's random source");
  cipher_for(key, message.view())
      .seal(only_iv, bytes_of_text(place), {bytes_of_text(plain)},
            message.data() + message_salt_size);
  std::string line(sealed_prefix);
  line.resize(line.size() + (message.size() + 2) / 3 * 4);
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(line.data() + sealed_prefix.size()),
                  reinterpret_cast<unsigned char*>(message.data()),
                  static_cast<int>(message.size()));
  return line;
}

std::optional<std::string> unseal_text(const FabricKey& key, std::string_view place,
                                       std::string_view sealed) {
  if (!sealed.starts_with(sealed_prefix)) return {};
  sealed.remove_prefix(sealed_prefix.size());
  sealed = sealed.substr(0, sealed.find_last_not_of(" \t\r\n") + 1);
  Bytes message(sealed.size());
  // It counts a byte for each sign of padding.
  const int size = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(message.data()),
                                   reinterpret_cast<const unsigned char*>(sealed.data()),
                                   static_cast<int>(sealed.size())) -
                   int{sealed.ends_with('=')} - int{sealed.ends_with("==")};
  if (std::cmp_less(size, message_salt_size + icv_size)) return {};
  const ByteSpan body = message.span().first(size).subspan(message_salt_size);
  if (!cipher_for(key, message.view()).open(only_iv, bytes_of_text(place), body)) return {};
  return std::string(reinterpret_cast<const char*>(body.data()), body.size() - icv_size);
}

}  // namespace softub::python
