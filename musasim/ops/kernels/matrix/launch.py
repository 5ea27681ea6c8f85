"""The launch that every kernel with an epilogue makes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from musasim.interface.kernel import Cost, In, Kernel, Out, Scalar, SeldomIn
from musasim.ops.context import Context
from musasim.ops.dtypes import INT32, UINT32, UINT64, Array, DType
from musasim.ops.kernels.layout import MAX_ACCESS_BYTES, View, index_type
from musasim.ops.kernels.matrix.epilogue import BoundEpilogue
from musasim.ops.kernels.matrix.walk import Fields, access, reader, record, vector_width, walk
from musasim.ops.kernels.source import Definition, source

MAX_VECTOR_WIDTH = 8


@dataclass(frozen=True)
class InputBuffer:
    """A buffer that a kernel reads. An absent one is a null pointer to `dtype`."""

    view: View | None
    dtype: DType
    seldom: bool = False


def output_vector_width(out: View, finish: BoundEpilogue) -> int:
    """How many neighbouring columns one thread finishes."""
    if access(out) != "PACKED":
        return 1
    most = min(MAX_VECTOR_WIDTH, MAX_ACCESS_BYTES // out.dtype.itemsize)
    return finish.vector_width(vector_width(out, most))


def launch(
    ctx: Context,
    name: str,
    file: str,
    *,
    problem: Fields,
    inputs: Sequence[InputBuffer],
    out: View,
    finish: BoundEpilogue,
    sums: DType,
    compute: Callable[[Sequence[Array | None], Sequence[Array | None]], Array],
    cost: Cost | Callable[..., Cost],
    largest_index: int,
    grid: int,
    block: int,
    shared_bytes: int = 0,
    definitions: Mapping[str, Definition],
) -> None:
    """Launch `name(problem, *inputs, EPILOGUE_PARAMETERS)`.

    Its twin stores `compute(the inputs' buffers, the operands' buffers)` in `out`.
    """
    views = [view for view in (*(i.view for i in inputs), out, *finish.operands) if view]
    index = index_type(largest_index, *(view.tensor.size for view in views))
    places = {f"operand{number}": walk(view) for number, view in enumerate(finish.operands)}
    shapes, walks = record(problem, index), record({"out": walk(out), **places}, index)
    read_out, count = reader(out), len(inputs)

    def twin(_: object, *args: Array | None) -> None:
        read_out(args[count + 1])[...] = compute(args[:count], args[count + 2 :])

    params = [
        Scalar(shapes.dtype),
        *((SeldomIn if given.seldom else In)(given.dtype) for given in inputs),
        Scalar(walks.dtype),
        Out(out.dtype),
        *(In(view.dtype) for view in finish.operands),
    ]
    text = source(
        f"matrix/{file}",
        finish.code(sums),
        Index=index,
        Unsigned=UINT32 if index == INT32 else UINT64,
        Problem=shapes.dtype,
        Walks=walks.dtype,
        Sum=sums,
        Result=finish.expr.dtype,
        Out=out.dtype,
        OUT_ACCESS="PACKED" if access(out) == "PACKED" else "STRIDED",
        THREADS=block,
        **definitions,
    )
    ctx.launch(
        Kernel(name, params, text, twin, cost),
        shapes,
        *(given.view.tensor if given.view else None for given in inputs),
        walks,
        out.tensor,
        *(view.tensor for view in finish.operands),
        grid=grid,
        block=block,
        shared_bytes=shared_bytes,
    )
