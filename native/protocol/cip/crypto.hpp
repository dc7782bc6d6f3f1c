// libcrypto's primitives, as CIP uses them. Whatever libcrypto fails to do throws.
#pragma once

#include <array>
#include <initializer_list>
#include <memory>
#include <string_view>

#include "protocol/base/bytes.hpp"

struct evp_cipher_st;
struct evp_cipher_ctx_st;

namespace softub {

inline constexpr std::size_t gcm_iv_size = 12;
inline constexpr std::size_t icv_size = 12;

// Bytes that are wiped when they go.
struct Secret {
  ~Secret();
  std::array<std::byte, 32> bytes{};
};

using Digest = std::array<std::byte, 32>;

// Both with SHA-256.
Secret hkdf(const Secret& secret, ByteView salt, ByteView info);
Digest hmac(const Secret& key, ByteView message);

// In a time that does not depend on where they differ.
bool same_bytes(ByteView a, ByteView b);

using Cipher = std::shared_ptr<evp_cipher_st>;
// Null if this libcrypto does not have it.
Cipher find_cipher(const char* name);
const char* crypto_library();

// A GCM cipher under one key, of which it takes as many bytes as it needs.
class Gcm {
 public:
  using Iv = std::span<const std::byte, gcm_iv_size>;

  Gcm(const Cipher& cipher, const Secret& key);

  // Writes the ciphertext of `parts`, and then the ICV. Each byte of them is read once.
  void seal(Iv iv, ByteView clear, std::initializer_list<ByteView> parts, std::byte* out);
  // Decrypts in place what precedes the ICV in `sealed`. If false, those bytes mean nothing.
  bool open(Iv iv, ByteView clear, ByteSpan sealed);

 private:
  void begin(Iv iv, ByteView clear, bool encrypting);
  std::byte* update(ByteView in, std::byte* out);

  std::unique_ptr<evp_cipher_ctx_st, void (*)(evp_cipher_ctx_st*)> context_;
};

}  // namespace softub
