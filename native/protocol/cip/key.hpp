#pragma once

#include <string>

#include "protocol/cip/crypto.hpp"

namespace softub {

// What every member of a keyed fabric shares. The secret itself only ever goes into HKDF.
struct FabricKey {
  // The label has the cipher's name, so ends that differ in that have nothing in common.
  Secret derive(std::string_view purpose, ByteView salt = {}, ByteView context = {}) const {
    std::string info = "softub 1 " + cipher_name + " ";
    info.append(purpose).append(reinterpret_cast<const char*>(context.data()), context.size());
    return hkdf(secret, salt, std::as_bytes(std::span(info)));
  }

  Secret secret;
  std::string cipher_name;
  Cipher cipher;
  // A sender changes its keys after this many bytes.
  std::uint64_t rekey_bytes = 0;
  // Tells keys apart between processes of one user, and never leaves the host. It is not 0.
  std::uint64_t id = 0;
  // Absolute, for the processes that this one starts.
  std::string path;
};

// Null on a fabric without a key.
using SharedKey = std::shared_ptr<const FabricKey>;

inline std::uint64_t id_of(const SharedKey& key) { return key ? key->id : 0; }

}  // namespace softub
