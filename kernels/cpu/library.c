// The C back end, as one translation unit. kernels/interface.py has the contract of each op.
#include "attention.h"
#include "delta_net.h"
#include "exchange.h"
#include "experts.h"
#include "integer.h"
#include "linear.h"
#include "rowwise.h"
#include "sampling.h"
