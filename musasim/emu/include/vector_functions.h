/* Programs include this for make_float4 and its kin. */
#include "musa_runtime.h"
