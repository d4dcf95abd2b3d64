#include "cli/names.h"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <span>
#include <stdexcept>

namespace allfold::cli {
namespace {

// In the order of the enums' values.
constexpr std::array kTypeNames = {"int8",   "uint8", "int32", "uint32", "int64",
                                   "uint64", "half",  "float", "double", "bfloat16"};
constexpr std::array kOpNames = {"sum", "prod", "max", "min", "avg"};

constexpr std::string_view kUnits = "KMGT";
constexpr double kSizeLimit = 0x1p48;

template <typename Enum>
std::vector<Enum> ParseChoice(std::string_view text, std::span<const char* const> names) {
  const std::string wanted = Lowercase(text);
  std::vector<Enum> values;
  std::string choices;
  for (size_t i = 0; i < names.size(); ++i) {
    if (wanted == "all" || wanted == names[i]) values.push_back(static_cast<Enum>(i));
    choices.append(names[i]).append(", ");
  }
  if (values.empty()) {
    throw std::invalid_argument("'" + std::string(text) + "' is not one of " + choices + "or all");
  }
  return values;
}

// The power of two that a suffix stands for, or -1.
int UnitShift(const std::string& suffix) {
  if (suffix.empty() || suffix == "b") return 0;
  const size_t unit = kUnits.find(static_cast<char>(std::toupper(suffix[0] & 0xff)));
  const std::string rest = suffix.substr(1);
  if (unit == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "ib")) return -1;
  return 10 * static_cast<int>(unit + 1);
}

}  // namespace

uint64_t ParseSize(std::string_view text) {
  double number = 0;
  const char* const begin = text.data();
  const auto [end, error] =
      std::from_chars(begin, begin + text.size(), number, std::chars_format::fixed);
  const int shift = UnitShift(Lowercase(text.substr(end - begin)));
  if (error != std::errc() || shift < 0 || !(number >= 0)) {
    throw std::invalid_argument("'" + std::string(text) +
                                "' is not a size such as 512, 8K or 1MiB");
  }
  const double bytes = std::ldexp(number, shift);
  if (bytes >= kSizeLimit) throw std::invalid_argument("'" + std::string(text) + "' is too large");
  return static_cast<uint64_t>(bytes);
}

std::string FormatSize(uint64_t bytes) {
  std::string unit;
  for (const char larger : kUnits) {
    if (bytes == 0 || bytes % 1024 != 0) break;
    bytes /= 1024;
    unit = larger;
  }
  return std::to_string(bytes) + unit;
}

std::vector<allfold_dtype> ParseTypes(std::string_view text) {
  const std::string name = Lowercase(text);
  if (name == "float16") return {ALLFOLD_DTYPE_FLOAT16};
  if (name == "float32") return {ALLFOLD_DTYPE_FLOAT32};
  if (name == "float64") return {ALLFOLD_DTYPE_FLOAT64};
  return ParseChoice<allfold_dtype>(text, kTypeNames);
}

std::vector<allfold_op> ParseOps(std::string_view text) {
  return ParseChoice<allfold_op>(text, kOpNames);
}

const char* TypeName(allfold_dtype dtype) { return kTypeNames.at(dtype); }

const char* OpName(allfold_op op) { return kOpNames.at(op); }

std::string Lowercase(std::string_view text) {
  std::string result(text);
  for (char& letter : result) letter = static_cast<char>(std::tolower(letter & 0xff));
  return result;
}

}  // namespace allfold::cli
