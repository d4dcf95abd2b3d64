#include "core/base/parse.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <initializer_list>
#include <system_error>
#include <utility>

namespace allfold {
namespace {

struct Unit {
  std::string_view name;
  double factor;
};

// A number that is not negative, times its unit.
std::optional<double> ParseQuantity(std::string_view text, std::initializer_list<Unit> units) {
  text = Trim(text);
  double number = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (status != std::errc() || std::signbit(number)) return std::nullopt;
  const std::string suffix = ParseWord(text.substr(end - text.data()));
  for (const Unit& unit : units) {
    // The bound also rules out infinity and NaN.
    if (unit.name == suffix && number * unit.factor <= 0x1p62) return number * unit.factor;
  }
  return std::nullopt;
}

// The length of the character that starts `text`, or 0 if it is malformed or not for showing.
size_t PlainLength(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return lead >= ' ' && lead != 0x7f ? 1 : 0;
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = lead & (0x7f >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  constexpr std::array<uint32_t, 3> kLeast = {0xa0, 0x800, 0x10000};  // The first is past C1.
  const auto within = [code](uint32_t least, uint32_t most) {
    return code >= least && code <= most;
  };
  const bool reorders_or_breaks = within(0x2028, 0x202e) || within(0x2066, 0x2069);
  const bool valid = within(kLeast[length - 2], 0x10ffff) && !within(0xd800, 0xdfff);
  return valid && !reorders_or_breaks ? length : 0;
}

}  // namespace

std::string PlainText(std::string_view text, size_t max_bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string plain;
  while (!text.empty()) {
    const size_t length = PlainLength(text);
    const std::array escape = {'\\', 'x', kDigits[text[0] >> 4 & 15], kDigits[text[0] & 15]};
    const std::string_view piece =
        length != 0 ? text.substr(0, length) : std::string_view(escape.data(), escape.size());
    if (plain.size() + piece.size() > max_bytes) break;
    plain += piece;
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return plain;
}

std::string_view Trim(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return "";
  return text.substr(first, text.find_last_not_of(kSpaces) + 1 - first);
}

std::string ReadVariable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return std::string(Trim(value != nullptr ? value : ""));
}

std::string ParseWord(std::string_view text) {
  std::string word(Trim(text));
  for (char& letter : word) {
    // Not std::tolower, which follows the program's locale.
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
    if (letter == '-') letter = '_';
  }
  return word;
}

std::optional<bool> ParseBool(std::string_view text) {
  const std::string word = ParseWord(text);
  if (word == "1" || word == "true" || word == "on" || word == "yes") return true;
  if (word == "0" || word == "false" || word == "off" || word == "no") return false;
  return std::nullopt;
}

std::optional<uint64_t> ParseInteger(std::string_view text) {
  text = Trim(text);
  uint64_t number = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (status != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::optional<int> ParseInteger(std::string_view text, int least, int most) {
  const std::optional<uint64_t> number = ParseInteger(text);
  if (!number || std::cmp_less(*number, least) || std::cmp_greater(*number, most)) return {};
  return static_cast<int>(*number);
}

std::optional<uint64_t> ParseSize(std::string_view text) {
  const std::optional<double> bytes = ParseQuantity(text, {{"", 1},
                                                           {"b", 1},
                                                           {"k", 0x1p10},
                                                           {"kb", 0x1p10},
                                                           {"kib", 0x1p10},
                                                           {"m", 0x1p20},
                                                           {"mb", 0x1p20},
                                                           {"mib", 0x1p20},
                                                           {"g", 0x1p30},
                                                           {"gb", 0x1p30},
                                                           {"gib", 0x1p30},
                                                           {"t", 0x1p40},
                                                           {"tb", 0x1p40},
                                                           {"tib", 0x1p40}});
  if (!bytes) return std::nullopt;
  // "1.1M" is rounded down, but a bare "1.5" has lost its unit.
  if (*bytes != std::floor(*bytes) && text.find_first_of("kKmMgGtT") == std::string_view::npos)
    return std::nullopt;
  return static_cast<uint64_t>(*bytes);
}

std::optional<std::chrono::nanoseconds> ParseDuration(std::string_view text) {
  const std::optional<double> nanoseconds = ParseQuantity(text, {{"", 1e9},
                                                                 {"ns", 1},
                                                                 {"us", 1e3},
                                                                 {"ms", 1e6},
                                                                 {"s", 1e9},
                                                                 {"m", 60e9},
                                                                 {"min", 60e9},
                                                                 {"h", 3600e9}});
  if (!nanoseconds) return std::nullopt;
  return std::chrono::nanoseconds(std::llround(*nanoseconds));
}

}  // namespace allfold
