/* Named constants, as double and, with _F, as float. */
#pragma once

#include <float.h>
#include <math.h>

#define MUSART_INF __builtin_inf()
#define MUSART_NAN __builtin_nan("")
#define MUSART_ZERO 0.0
#define MUSART_NEG_ZERO (-0.0)
#define MUSART_ONE 1.0
#define MUSART_THIRD (1.0 / 3)
#define MUSART_PI M_PI
#define MUSART_PIO2 M_PI_2
#define MUSART_PIO4 M_PI_4
#define MUSART_SQRT_HALF M_SQRT1_2
#define MUSART_SQRT_TWO M_SQRT2
#define MUSART_L2E M_LOG2E
#define MUSART_LGE M_LOG10E
#define MUSART_LN2 M_LN2
#define MUSART_LNT M_LN10
#define MUSART_2_OVER_PI M_2_PI
#define MUSART_SQRT_2_OVER_PI (M_2_SQRTPI * M_SQRT1_2)

#define MUSART_INF_F ((float)MUSART_INF)
#define MUSART_NAN_F ((float)MUSART_NAN)
#define MUSART_ZERO_F ((float)MUSART_ZERO)
#define MUSART_NEG_ZERO_F ((float)MUSART_NEG_ZERO)
#define MUSART_ONE_F ((float)MUSART_ONE)
#define MUSART_THIRD_F ((float)MUSART_THIRD)
#define MUSART_PI_F ((float)MUSART_PI)
#define MUSART_PIO2_F ((float)MUSART_PIO2)
#define MUSART_PIO4_F ((float)MUSART_PIO4)
#define MUSART_SQRT_HALF_F ((float)MUSART_SQRT_HALF)
#define MUSART_SQRT_TWO_F ((float)MUSART_SQRT_TWO)
#define MUSART_L2E_F ((float)MUSART_L2E)
#define MUSART_LGE_F ((float)MUSART_LGE)
#define MUSART_LN2_F ((float)MUSART_LN2)
#define MUSART_LNT_F ((float)MUSART_LNT)
#define MUSART_2_OVER_PI_F ((float)MUSART_2_OVER_PI)
#define MUSART_SQRT_2_OVER_PI_F ((float)MUSART_SQRT_2_OVER_PI)
#define MUSART_MAX_NORMAL_F FLT_MAX
