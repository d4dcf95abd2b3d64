#include "core/bootstrap/unique_id.h"

#include <algorithm>
#include <string_view>

#include "core/bootstrap/crypto.h"

namespace allfold::bootstrap {
namespace {

constexpr std::string_view kMagic = "AFID";
constexpr uint8_t kFormat = 1;
constexpr size_t kFormatAt = 4;
constexpr size_t kHostSizeAt = 5;
constexpr size_t kPortAt = 6;
constexpr size_t kSecretAt = 8;
constexpr size_t kHostAt = kSecretAt + kSecretSize;
constexpr size_t kChecksumAt = kHostAt + kMaxHostSize;
constexpr size_t kChecksumSize = sizeof(UniqueId) - kChecksumAt;

std::string_view View(const UniqueId& id, size_t at, size_t size) {
  return {reinterpret_cast<const char*>(&id[at]), size};
}

std::string Checksum(const UniqueId& id) {
  return Sha256(View(id, 0, kChecksumAt)).substr(0, kChecksumSize);
}

}  // namespace

UniqueId EncodeId(const Invitation& invitation) {
  UniqueId id{};
  char* const bytes = reinterpret_cast<char*>(id.data());
  kMagic.copy(bytes, kMagic.size());
  id[kFormatAt] = kFormat;
  id[kHostSizeAt] = invitation.address.host.copy(bytes + kHostAt, kMaxHostSize);
  id[kPortAt] = invitation.address.port & 255;
  id[kPortAt + 1] = invitation.address.port >> 8;
  invitation.secret.copy(bytes + kSecretAt, kSecretSize);
  Checksum(id).copy(bytes + kChecksumAt, kChecksumSize);
  return id;
}

Invitation DecodeId(const UniqueId& id, const std::string& source) {
  const auto refusal = [&](const std::string& fault) {
    return Error(ErrorCode::kInvalidArgument, source + " " + fault);
  };
  if (View(id, 0, kMagic.size()) != kMagic) {
    throw refusal("is damaged or was not made by allfold; generate one and copy all 128 bytes");
  }
  if (id[kFormatAt] != kFormat && View(id, kChecksumAt, kChecksumSize) == Checksum(id)) {
    throw refusal("has format " + std::to_string(id[kFormatAt]) +
                  ", which this version of allfold cannot read; use one version everywhere");
  }
  Invitation invitation{
      std::string(View(id, kSecretAt, kSecretSize)),
      {std::string(View(id, kHostAt, std::min<size_t>(id[kHostSizeAt], kMaxHostSize))),
       static_cast<uint16_t>(id[kPortAt] | id[kPortAt + 1] << 8)}};
  if (EncodeId(invitation) != id ||
      invitation.address.host.empty() != (invitation.address.port == 0)) {
    throw refusal("is damaged; copy all 128 bytes, and not as a C string");
  }
  return invitation;
}

}  // namespace allfold::bootstrap
