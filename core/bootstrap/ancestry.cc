#include "core/bootstrap/ancestry.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstddef>

#include "core/base/standard_descriptors.h"
#include "core/bootstrap/descriptor.h"

namespace allfold::bootstrap {
namespace {

// The fields of /proc/PID/stat, counted from the one after the name.
constexpr size_t kParentField = 1;
constexpr size_t kStartTimeField = 19;

// Bounds the walk, as process IDs can be reused while it goes on.
constexpr size_t kMaxGenerations = 256;

// Empty if it cannot be read.
std::string ReadProcFile(const std::string& pid, const char* name) {
  ReserveStandardDescriptors();
  const Descriptor file(open(("/proc/" + pid + "/" + name).c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> buffer{};
  for (ssize_t got = 0; (got = read(file.get(), buffer.data(), buffer.size())) > 0;) {
    text.append(buffer.data(), got);
  }
  return text;
}

// A name may hold spaces and parentheses, so the fields start at the last of those.
std::string Field(const std::string& stat, size_t index) {
  size_t at = stat.rfind(')');
  for (size_t i = 0; i <= index && at != std::string::npos; ++i) at = stat.find(' ', at + 1);
  return at == std::string::npos ? "" : stat.substr(at + 1, stat.find(' ', at + 1) - at - 1);
}

}  // namespace

bool Ancestor::StartedWith(const std::string& variable, const std::string& value) const {
  const std::string entries = '\0' + ReadProcFile(pid, "environ");
  return entries.find('\0' + variable + "=" + value + '\0') != std::string::npos;
}

std::vector<Ancestor> Ancestors() {
  // Containers that share a network each number their processes from 1.
  struct stat space = {};
  stat("/proc/self/ns/pid", &space);
  std::vector<Ancestor> ancestors;
  for (std::string fields = ReadProcFile("self", "stat"); ancestors.size() < kMaxGenerations;) {
    const std::string pid = Field(fields, kParentField);
    fields = pid.empty() ? "" : ReadProcFile(pid, "stat");
    if (fields.empty()) break;
    const size_t name = fields.find('(') + 1;
    std::string identity = pid;
    identity.append(" since ").append(Field(fields, kStartTimeField));
    identity.append(" in ").append(std::to_string(space.st_ino));
    ancestors.push_back({pid, fields.substr(name, fields.rfind(')') - name), identity});
  }
  return ancestors;
}

}  // namespace allfold::bootstrap
