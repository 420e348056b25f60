#include "isa.h"

#define OPS_TABLE ops_portable
#define LANES 4
#define ACCUMULATORS 8
#include "ops.h"
