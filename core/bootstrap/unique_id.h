// The layout of a unique ID.
//
//   bytes   0 to   3  "AFID"
//           4         format version
//           5         the length of the host, or 0 for no address
//           6 to   7  port, little-endian
//           8 to  31  secret
//          32 to 123  host, padded with zeros
//         124 to 127  the start of the SHA-256 of all before
#ifndef ALLFOLD_CORE_BOOTSTRAP_UNIQUE_ID_H_
#define ALLFOLD_CORE_BOOTSTRAP_UNIQUE_ID_H_

#include <cstddef>
#include <string>

#include "core/bootstrap/endpoint.h"
#include "core/bootstrap/join.h"

namespace allfold::bootstrap {

inline constexpr size_t kSecretSize = 24;
inline constexpr size_t kMaxHostSize = 92;

struct Invitation {
  std::string secret;
  HostPort address;  // With an empty host for the ranks' own machine.
};

UniqueId EncodeId(const Invitation& invitation);

// Throws kInvalidArgument for anything that EncodeId did not make. Errors begin with `source`.
Invitation DecodeId(const UniqueId& id, const std::string& source = "the unique ID");

}  // namespace allfold::bootstrap

#endif  // ALLFOLD_CORE_BOOTSTRAP_UNIQUE_ID_H_
