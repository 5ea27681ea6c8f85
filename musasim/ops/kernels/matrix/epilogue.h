// From finished sums to results, RUN columns at a time. epilogue.py generates epilogue(), and
// OPERANDS(X), which applies X(number, type, access) to each of its inputs but the sum.
#include "matrix/walk.h"

#define OPERAND_PARAMETER(i, Of, ACCESS) , const Of* __restrict__ operand##i
#define OPERAND_ARGUMENT(i, Of, ACCESS) , operand##i
#define OPERAND_FIELD(i, Of, ACCESS) Pack<Of, RUN> run##i;
#define OPERAND_VALUE(i, Of, ACCESS) , operands.run##i.at[lane]
#define OPERAND_LOAD(i, Of, ACCESS) \
    operands.run##i = load_run<RUN, ACCESS>(operand##i, walks.operand##i, row, column);

#define EPILOGUE_PARAMETERS const Walks walks, Out *__restrict__ out OPERANDS(OPERAND_PARAMETER)
#define EPILOGUE_ARGUMENTS walks, out OPERANDS(OPERAND_ARGUMENT)

struct Operands {
    OPERANDS(OPERAND_FIELD)
};

DEVICE Operands load_operands(Index row, Index column, EPILOGUE_PARAMETERS) {
    Operands operands;
    OPERANDS(OPERAND_LOAD)
    return operands;
}

DEVICE Pack<Result, RUN> apply_epilogue(const Pack<Sum, RUN>& sums, const Operands& operands) {
    Pack<Result, RUN> results;
    UNROLL for (int lane = 0; lane < RUN; ++lane) {
        results.at[lane] = epilogue(sums.at[lane] OPERANDS(OPERAND_VALUE));
    }
    return results;
}

#define FINISH_RUN(sums, operands, row, column) \
    store_run<OUT_ACCESS>(out, walks.out, row, column, apply_epilogue(sums, operands))
