// What this machine offers allfold, for people to read.
#ifndef ALLFOLD_CORE_COMM_REPORT_H_
#define ALLFOLD_CORE_COMM_REPORT_H_

#include <string>

namespace allfold {

std::string DescribeMachine();

}  // namespace allfold

#endif  // ALLFOLD_CORE_COMM_REPORT_H_
