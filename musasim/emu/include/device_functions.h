/* Programs include this for the device functions. */
#include "musa_runtime.h"
