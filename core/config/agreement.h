// Steps in which the ranks compare notes. What these throw, they throw on every rank alike.
#ifndef ALLFOLD_CORE_CONFIG_AGREEMENT_H_
#define ALLFOLD_CORE_CONFIG_AGREEMENT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/error.h"
#include "core/bootstrap/channel.h"
#include "core/config/settings.h"

namespace allfold {

// An AllGather that throws a rank's `problem` if any has one: this rank's own before another's.
// That leaves the channel healthy.
std::vector<std::string> GatherOrThrow(bootstrap::Channel& channel, std::string_view topic,
                                       const std::optional<Error>& problem, std::string_view bytes);

// Every rank's `extra`, which has one size on all, once they are known to agree on their settings.
std::vector<std::string> AgreeOnSettings(bootstrap::Channel& channel, const Settings& settings,
                                         const std::optional<Error>& problem,
                                         const std::string& extra);

// The `count` ranks at `ranks` in ascending order, once all are known to have listed the same.
std::vector<int> AgreeOnMembers(bootstrap::Channel& channel, const int32_t* ranks, size_t count);

}  // namespace allfold

#endif  // ALLFOLD_CORE_CONFIG_AGREEMENT_H_
