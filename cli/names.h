// Sizes, element types and operators as people type and read them.
#ifndef ALLFOLD_CLI_NAMES_H_
#define ALLFOLD_CLI_NAMES_H_

#include <allfold.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace allfold::cli {

// The parsers throw std::invalid_argument, with a message that says what they accept.

// Bytes from "512", "8K", "8kb", "1.5MiB" and so on. Every unit is a power of 1024.
uint64_t ParseSize(std::string_view text);

// Exact, in the largest unit that divides `bytes`: "8K", "1000".
std::string FormatSize(uint64_t bytes);

// One name, or "all". Types have nccl-tests' names, and also float16, float32 and float64.
std::vector<allfold_dtype> ParseTypes(std::string_view text);
std::vector<allfold_op> ParseOps(std::string_view text);

// Whether the operator is defined for the type, as a bitwise one is not for floats.
bool Reduces(allfold_op op, allfold_dtype dtype);

const char* TypeName(allfold_dtype dtype);
const char* OpName(allfold_op op);

}  // namespace allfold::cli

#endif  // ALLFOLD_CLI_NAMES_H_
