#include "protocol/cip/crypto.hpp"

#include <openssl/core_names.h>
#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/kdf.h>
#include <openssl/provider.h>

#include <stdexcept>
#include <string>

namespace softub {
namespace {

void ensure_crypto(bool succeeded, const char* what) {
  if (succeeded) return;
  ERR_clear_error();
  throw std::runtime_error(std::string("libcrypto failed at ") + what);
}

OSSL_PARAM parameter(const char* name, ByteView bytes) {
  return OSSL_PARAM_octet_string(name, octets(bytes.data()), bytes.size());
}

class LibcryptoGcm final : public Gcm::Library {
 public:
  LibcryptoGcm(const Cipher& cipher, const Secret& key) {
    ensure_crypto(
        context_ && EVP_CipherInit_ex2(context_.get(), cipher.get(), octets(key.bytes.data()),
                                       nullptr, 1, nullptr) == 1,
        "setting a key");
  }

  const char* name() const override { return crypto_library(); }

  void seal(Gcm::Iv iv, ByteView clear, std::initializer_list<ByteView> parts,
            std::byte* out) override {
    begin(iv, clear, true);
    for (const ByteView part : parts) out = update(part, out);
    int size = 0;
    std::array<OSSL_PARAM, 2> tag{
        {parameter(OSSL_CIPHER_PARAM_AEAD_TAG, {out, icv_size}), OSSL_PARAM_END}};
    ensure_crypto(EVP_CipherFinal_ex(context_.get(), octets(out), &size) == 1 &&
                      EVP_CIPHER_CTX_get_params(context_.get(), tag.data()) == 1,
                  "GCM");
  }

  bool open(Gcm::Iv iv, ByteView clear, ByteSpan text, ByteView icv) override {
    begin(iv, clear, false);
    std::byte* end = update(text, text.data());
    const std::array<OSSL_PARAM, 2> tag{
        {parameter(OSSL_CIPHER_PARAM_AEAD_TAG, icv), OSSL_PARAM_END}};
    ensure_crypto(EVP_CIPHER_CTX_set_params(context_.get(), tag.data()) == 1, "GCM");
    int size = 0;
    if (EVP_CipherFinal_ex(context_.get(), octets(end), &size) == 1) return true;
    // The queue is this thread's, which may be one that the program uses for TLS.
    ERR_clear_error();
    return false;
  }

 private:
  void begin(Gcm::Iv iv, ByteView clear, bool encrypting) {
    ensure_crypto(EVP_CipherInit_ex2(context_.get(), nullptr, nullptr, octets(iv.data()),
                                     encrypting ? 1 : 0, nullptr) == 1,
                  "setting an IV");
    update(clear, nullptr);
  }

  std::byte* update(ByteView in, std::byte* out) {
    if (in.empty()) return out;
    int size = 0;
    ensure_crypto(
        EVP_CipherUpdate(context_.get(), octets(out), &size, octets(in.data()), in.size()) == 1,
        "GCM");
    return out != nullptr ? out + size : nullptr;
  }

  std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> context_{EVP_CIPHER_CTX_new(),
                                                                      EVP_CIPHER_CTX_free};
};

}  // namespace

Secret::~Secret() { OPENSSL_cleanse(bytes.data(), bytes.size()); }

Secret hkdf(const Secret& secret, ByteView salt, ByteView info) {
  static EVP_KDF* const kdf = EVP_KDF_fetch(nullptr, "HKDF", nullptr);
  const std::unique_ptr<EVP_KDF_CTX, void (*)(EVP_KDF_CTX*)> context(EVP_KDF_CTX_new(kdf),
                                                                     EVP_KDF_CTX_free);
  std::string digest = "SHA256";
  const std::array<OSSL_PARAM, 5> parameters{
      {OSSL_PARAM_utf8_string(OSSL_KDF_PARAM_DIGEST, digest.data(), digest.size()),
       parameter(OSSL_KDF_PARAM_KEY, secret.bytes), parameter(OSSL_KDF_PARAM_INFO, info),
       salt.empty() ? OSSL_PARAM_construct_end() : parameter(OSSL_KDF_PARAM_SALT, salt),
       OSSL_PARAM_END}};
  Secret derived;
  ensure_crypto(context && EVP_KDF_derive(context.get(), octets(derived.bytes.data()),
                                          derived.bytes.size(), parameters.data()) == 1,
                "HKDF");
  return derived;
}

Digest hmac(const Secret& key, ByteView message) {
  Digest digest;
  ensure_crypto(HMAC(EVP_sha256(), key.bytes.data(), key.bytes.size(), octets(message.data()),
                     message.size(), octets(digest.data()), nullptr) != nullptr,
                "HMAC");
  return digest;
}

bool same_bytes(ByteView a, ByteView b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

Cipher find_cipher(const char* name) {
  // A controller thread may still be at work while its program exits.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  if (EVP_CIPHER* found = EVP_CIPHER_fetch(nullptr, name, nullptr)) return {found, EVP_CIPHER_free};
  ERR_clear_error();
  return nullptr;
}

const char* crypto_library() { return OpenSSL_version(OPENSSL_VERSION); }

Gcm::Gcm(const Cipher& cipher, const Secret& key) {
  // A host that has configured another provider, such as FIPS, gets that one.
  const std::string_view provider = OSSL_PROVIDER_get0_name(EVP_CIPHER_get0_provider(cipher.get()));
  if (provider == "default" && EVP_CIPHER_get_nid(cipher.get()) == NID_aes_256_gcm) {
    library_ = ipsec_mb_gcm(key);
  }
  if (!library_) library_ = std::make_unique<LibcryptoGcm>(cipher, key);
}

}  // namespace softub
