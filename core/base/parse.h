// Reads values as people type them. Case and surrounding spaces never matter.
#ifndef ALLFOLD_CORE_BASE_PARSE_H_
#define ALLFOLD_CORE_BASE_PARSE_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace allfold {

std::string_view Trim(std::string_view text);

// The variable's value without surrounding spaces. Empty if it is not set.
std::string ReadVariable(const std::string& name);

// Others' text, made fit for a message or a log line: valid UTF-8 on one line, in which each byte
// of a control or direction character, or of no character, is spelled as in \x1b. It is cut between
// characters to at most `max_bytes`. Text that is already so is returned unchanged.
std::string PlainText(std::string_view text, size_t max_bytes = 4096);

// Trimmed, in lower case, and with '_' for '-'.
std::string ParseWord(std::string_view text);

// Each gives nothing for text that it does not understand.
std::optional<bool> ParseBool(std::string_view text);
std::optional<uint64_t> ParseInteger(std::string_view text);
std::optional<int> ParseInteger(std::string_view text, int least, int most);  // Not negative.
std::optional<uint64_t> ParseSize(std::string_view text);  // K, KB and KiB all mean 1,024.
std::optional<std::chrono::nanoseconds> ParseDuration(std::string_view text);  // Seconds if bare.

}  // namespace allfold

#endif  // ALLFOLD_CORE_BASE_PARSE_H_
