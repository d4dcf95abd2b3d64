// Hashes and random bytes, written here because the library has no run-time dependency.
#ifndef ALLFOLD_CORE_BOOTSTRAP_CRYPTO_H_
#define ALLFOLD_CORE_BOOTSTRAP_CRYPTO_H_

#include <cstddef>
#include <string>
#include <string_view>

namespace allfold::bootstrap {

// FIPS 180-4 and RFC 2104. Each returns 32 bytes.
std::string Sha256(std::string_view data);
std::string Hmac(std::string_view key, std::string_view data);

// Takes a time that does not depend on where the two differ.
bool SameSecret(std::string_view left, std::string_view right);

std::string RandomBytes(size_t count);

std::string Hex(std::string_view bytes);

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_CRYPTO_H_
