/* Programs include this for the runtime's types. */
#include "musa_runtime.h"
