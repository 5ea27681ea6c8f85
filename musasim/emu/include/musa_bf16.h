// Bfloat16.
#pragma once

#include "musa_fp16.h"

MUSA_EMU_SMALL_FLOAT(__mt_bfloat16, __mt_bfloat162, musa_emu::BfloatFormat, bfloat16)
typedef __mt_bfloat16 mt_bfloat16;
typedef __mt_bfloat162 mt_bfloat162;
