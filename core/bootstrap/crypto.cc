#include "core/bootstrap/crypto.h"

#include <sys/random.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cstdint>

#include "core/base/error.h"

namespace allfold::bootstrap {
namespace {

constexpr size_t kBlockSize = 64;

// The first 32 bits after the point of the `degree`-th roots of the first N primes.
template <size_t N>
constexpr std::array<uint32_t, N> RootsOfPrimes(int degree) {
  std::array<uint32_t, N> fractions{};
  size_t found = 0;
  for (uint32_t candidate = 2; found < N; ++candidate) {
    uint32_t divisor = 2;
    while (candidate % divisor != 0) ++divisor;
    if (divisor != candidate) continue;
    uint64_t root = 0;
    for (uint64_t bit = uint64_t{1} << 35; bit != 0; bit >>= 1) {
      __uint128_t power = 1;
      for (int i = 0; i < degree; ++i) power *= root | bit;
      if (power <= __uint128_t{candidate} << (32 * degree)) root |= bit;
    }
    fractions[found++] = static_cast<uint32_t>(root);
  }
  return fractions;
}

constexpr auto kInitialState = RootsOfPrimes<8>(2);
constexpr auto kRoundConstants = RootsOfPrimes<64>(3);

void Compress(std::string_view block, std::array<uint32_t, 8>& state) {
  using std::rotr;
  std::array<uint32_t, 64> w{};
  for (size_t i = 0; i < kBlockSize; ++i) w[i / 4] = w[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  for (size_t i = 16; i < w.size(); ++i) {
    const uint32_t x = w[i - 15];
    const uint32_t y = w[i - 2];
    w[i] = w[i - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3) + w[i - 7] +
           (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10);
  }
  std::array<uint32_t, 8> working = state;
  for (size_t i = 0; i < w.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const uint32_t t1 = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                        kRoundConstants[i] + w[i];
    const uint32_t t2 = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    working = {t1 + t2, a, b, c, d + t1, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += working[i];
}

void AppendBigEndian(uint64_t value, int size, std::string& out) {
  for (int i = size - 1; i >= 0; --i) out.push_back(static_cast<char>(value >> (8 * i)));
}

}  // namespace

std::string Sha256(std::string_view data) {
  std::string padded(data);
  padded.push_back('\x80');
  while (padded.size() % kBlockSize != kBlockSize - 8) padded.push_back('\0');
  AppendBigEndian(uint64_t{data.size()} * 8, 8, padded);

  std::array<uint32_t, 8> state = kInitialState;
  for (size_t at = 0; at < padded.size(); at += kBlockSize) {
    Compress(std::string_view(padded).substr(at, kBlockSize), state);
  }
  std::string digest;
  for (const uint32_t word : state) AppendBigEndian(word, 4, digest);
  return digest;
}

std::string Hmac(std::string_view key, std::string_view data) {
  std::string inner = key.size() > kBlockSize ? Sha256(key) : std::string(key);
  inner.resize(kBlockSize);
  std::string outer = inner;
  for (char& byte : inner) byte ^= 0x36;
  for (char& byte : outer) byte ^= 0x5c;
  return Sha256(outer + Sha256(inner.append(data)));
}

bool SameSecret(std::string_view left, std::string_view right) {
  if (left.size() != right.size()) return false;
  volatile int difference = 0;
  for (size_t i = 0; i < left.size(); ++i) difference = difference | (left[i] ^ right[i]);
  return difference == 0;
}

std::string RandomBytes(size_t count) {
  std::string bytes(count, '\0');
  for (size_t filled = 0; filled < count;) {
    const ssize_t got = getrandom(&bytes[filled], count - filled, 0);
    if (got < 0 && errno != EINTR) throw SystemError("reading random bytes", errno);
    if (got > 0) filled += got;
  }
  return bytes;
}

std::string Hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const char byte : bytes) {
    text.push_back(kDigits[static_cast<uint8_t>(byte) >> 4]);
    text.push_back(kDigits[byte & 15]);
  }
  return text;
}

}  // namespace allfold::bootstrap
