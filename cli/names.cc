#include "cli/names.h"

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <utility>

#include "client/reference.h"
#include "core/base/parse.h"

namespace allfold::cli {
namespace {

constexpr std::array<std::pair<allfold_dtype, const char*>, 3> kNcclTestsNames = {{
    {ALLFOLD_DTYPE_FLOAT16, "half"},
    {ALLFOLD_DTYPE_FLOAT32, "float"},
    {ALLFOLD_DTYPE_FLOAT64, "double"},
}};

// A value goes by the name that we print, and by the reference's.
template <typename ReferenceEnum, typename Enum>
std::vector<Enum> ParseChoice(std::string_view text, const std::vector<ReferenceEnum>& known,
                              const char* (*name_of)(Enum)) {
  const std::string wanted = ParseWord(text);
  std::vector<Enum> values;
  std::string choices;
  for (const ReferenceEnum one : known) {
    const auto value = static_cast<Enum>(one);
    if (wanted == "all" || wanted == name_of(value) || wanted == NameOf(one)) {
      values.push_back(value);
    }
    choices.append(name_of(value)).append(", ");
  }
  if (values.empty()) {
    throw std::invalid_argument("'" + std::string(text) + "' is not one of " + choices + "or all");
  }
  return values;
}

}  // namespace

uint64_t ParseSize(std::string_view text) {
  const std::optional<uint64_t> bytes = allfold::ParseSize(text);
  const std::string quoted = "'" + std::string(text) + "'";
  if (!bytes || text.find_first_of("eE") != std::string_view::npos) {
    throw std::invalid_argument(quoted + " is not a size such as 512, 8K or 1MiB");
  }
  if (*bytes >= uint64_t{1} << 48) throw std::invalid_argument(quoted + " is too large");
  return *bytes;
}

std::string FormatSize(uint64_t bytes) {
  std::string unit;
  for (const char larger : {'K', 'M', 'G', 'T'}) {
    if (bytes == 0 || bytes % 1024 != 0) break;
    bytes /= 1024;
    unit = larger;
  }
  return std::to_string(bytes) + unit;
}

std::vector<allfold_dtype> ParseTypes(std::string_view text) {
  return ParseChoice(text, reference::Types(), TypeName);
}

std::vector<allfold_op> ParseOps(std::string_view text) {
  return ParseChoice(text, reference::Ops(), OpName);
}

bool Reduces(allfold_op op, allfold_dtype dtype) {
  return std::ranges::count(OpsOf(static_cast<reference::Type>(dtype)),
                            static_cast<reference::Op>(op)) != 0;
}

const char* TypeName(allfold_dtype dtype) {
  for (const auto& [known, name] : kNcclTestsNames) {
    if (known == dtype) return name;
  }
  return NameOf(static_cast<reference::Type>(dtype));
}

const char* OpName(allfold_op op) { return NameOf(static_cast<reference::Op>(op)); }

}  // namespace allfold::cli
