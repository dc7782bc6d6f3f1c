// AES-256-GCM from Intel's multi-buffer library. It is four times as fast as OpenSSL 3.0's, and has
// hardly any cost for each message.
#include "protocol/cip/crypto.hpp"

#ifdef SOFTUB_IPSEC_MB
#include <intel-ipsec-mb.h>
#include <openssl/crypto.h>

namespace softub {
namespace {

// It is only a table of the functions that suit this processor, so threads share it.
const IMB_MGR* ipsec_mb_functions() {
  static const IMB_MGR* const functions = []() -> const IMB_MGR* {
    IMB_MGR* manager = alloc_mb_mgr(0);
    if (manager == nullptr) return nullptr;
    IMB_ARCH found = IMB_ARCH_NONE;
    init_mb_mgr_auto(manager, &found);
    if (found >= IMB_ARCH_SSE && imb_get_errno(manager) == 0) return manager;
    free_mb_mgr(manager);
    return nullptr;
  }();
  return functions;
}

class IpsecMbGcm final : public Gcm::Library {
 public:
  explicit IpsecMbGcm(const Secret& key) { IMB_AES256_GCM_PRE(calls_, key.bytes.data(), &key_); }
  IpsecMbGcm(const IpsecMbGcm&) = delete;
  IpsecMbGcm& operator=(const IpsecMbGcm&) = delete;
  ~IpsecMbGcm() override { OPENSSL_cleanse(&key_, sizeof key_); }

  const char* name() const override { return "intel-ipsec-mb " IMB_VERSION_STR; }

  void seal(Gcm::Iv iv, ByteView clear, std::initializer_list<ByteView> parts,
            std::byte* out) override {
    gcm_context_data state;
    IMB_AES256_GCM_INIT(calls_, &key_, &state, octets(iv.data()), octets(clear.data()),
                        clear.size());
    for (const ByteView part : parts) {
      if (part.empty()) continue;
      IMB_AES256_GCM_ENC_UPDATE(calls_, &key_, &state, octets(out), octets(part.data()),
                                part.size());
      out += part.size();
    }
    IMB_AES256_GCM_ENC_FINALIZE(calls_, &key_, &state, octets(out), icv_size);
  }

  bool open(Gcm::Iv iv, ByteView clear, ByteSpan text, ByteView icv) override {
    gcm_context_data state;
    std::array<std::byte, icv_size> own{};
    IMB_AES256_GCM_DEC(calls_, &key_, &state, octets(text.data()), octets(text.data()), text.size(),
                       octets(iv.data()), octets(clear.data()), clear.size(), octets(own.data()),
                       own.size());
    return same_bytes(own, icv);
  }

 private:
  alignas(64) gcm_key_data key_{};
  const IMB_MGR* const calls_ = ipsec_mb_functions();
};

}  // namespace

std::unique_ptr<Gcm::Library> ipsec_mb_gcm(const Secret& key) {
  return ipsec_mb_functions() != nullptr ? std::make_unique<IpsecMbGcm>(key) : nullptr;
}

}  // namespace softub

#else

std::unique_ptr<softub::Gcm::Library> softub::ipsec_mb_gcm(const Secret& /*key*/) { return {}; }

#endif
