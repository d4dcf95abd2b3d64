// The allfold command. docs/configuration.md is its manual.
#include <cstdio>
#include <exception>
#include <variant>

#include "cli/options.h"
#include "core/base/parse.h"
#include "core/base/standard_descriptors.h"

namespace allfold::cli {

static int Execute(const Text& options) {
  std::fputs(options.text.c_str(), stdout);
  return 0;
}

}  // namespace allfold::cli

int main(int argc, char** argv) {
  namespace cli = allfold::cli;
  allfold::ReserveStandardDescriptors();
  // Rows show as they are measured, and none is lost when the launcher stops this rank.
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  try {
    const int status = std::visit([](const auto& options) { return cli::Execute(options); },
                                  cli::ParseCommandLine(argc, argv));
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return status;
    std::fputs("allfold: cannot write to standard output\n", stderr);
  } catch (const cli::UsageError& error) {
    std::fprintf(stderr, "allfold: %s (see --help)\n", allfold::PlainText(error.what()).c_str());
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "allfold: %s\n", allfold::PlainText(error.what()).c_str());
  }
  return 1;
}
