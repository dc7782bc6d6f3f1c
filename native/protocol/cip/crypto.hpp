// The primitives that CIP uses. Whatever libcrypto fails to do throws.
#pragma once

#include <array>
#include <initializer_list>
#include <memory>
#include <string_view>

#include "protocol/base/bytes.hpp"

struct evp_cipher_st;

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

// The libraries' parameters are not const, even those that they only read.
inline unsigned char* octets(const std::byte* bytes) {
  return reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes));
}

// A GCM cipher under one key, of which it takes as many bytes as it needs.
class Gcm {
 public:
  using Iv = std::span<const std::byte, gcm_iv_size>;

  class Library {
   public:
    virtual ~Library() = default;
    virtual const char* name() const = 0;
    virtual void seal(Iv iv, ByteView clear, std::initializer_list<ByteView> parts,
                      std::byte* out) = 0;
    virtual bool open(Iv iv, ByteView clear, ByteSpan text, ByteView icv) = 0;
  };

  Gcm(const Cipher& cipher, const Secret& key);

  const char* library() const { return library_->name(); }
  // Writes the ciphertext of `parts`, and then the ICV. Each byte of them is read once.
  void seal(Iv iv, ByteView clear, std::initializer_list<ByteView> parts, std::byte* out) {
    library_->seal(iv, clear, parts, out);
  }
  // Decrypts in place what precedes the ICV in `sealed`. If false, those bytes mean nothing.
  bool open(Iv iv, ByteView clear, ByteSpan sealed) {
    return sealed.size() >= icv_size &&
           library_->open(iv, clear, sealed.first(sealed.size() - icv_size), sealed.last(icv_size));
  }

 private:
  std::unique_ptr<Library> library_;
};

// AES-256-GCM. Null if the build lacks that library, or the processor what it needs.
std::unique_ptr<Gcm::Library> ipsec_mb_gcm(const Secret& key);

}  // namespace softub
