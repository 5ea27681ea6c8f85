// Half precision.
#pragma once

#include "emu/small_float.h"

MUSA_EMU_SMALL_FLOAT(__half, __half2, musa_emu::HalfFormat, half)
typedef __half half;
typedef __half2 half2;
