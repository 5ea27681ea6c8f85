/* Programs include this for threadIdx and its kin. */
#include "musa_runtime.h"
