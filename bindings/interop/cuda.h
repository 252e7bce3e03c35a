#pragma once

#include "bindings.h"

namespace shardwise::bindings {

void bind_cuda(nb::module_& module);

}  // namespace shardwise::bindings
