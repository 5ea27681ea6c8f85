"""Gives a normalisation the work around it, since it reads and writes every row anyway.

That is the bias and the residual before it, which would cost the vendor's BLAS a pass of its own,
and any reordering of rows on either side, as into and out of shifted windows.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from musasim.ops.dtypes import INT32, Array, compute_type
from musasim.ops.operators.elementwise import ELEMENTWISE, add, cast
from musasim.ops.operators.indexing import gather
from musasim.ops.operators.linear import MATMUL, epilogue_for
from musasim.ops.operators.movement import CONCAT, RESHAPE, SLICE, TRANSPOSE, reshape
from musasim.ops.operators.reductions import LAYER_NORM
from musasim.ops.passes.fusion import is_sum_of_operands
from musasim.ops.passes.program import Program, producer, rebuilt
from musasim.ops.registry import Operand
from musasim.ops.values import Step, Value, attribute_to_nodes, upstream_steps

# The tables of rows are made on the host.
MAX_REORDERED_ROWS = 1 << 22


@dataclass(frozen=True)
class _Rows:
    """A value, as the rows of another in some order."""

    source: Value
    order: Array | None = None
    """None if they are as they were."""
    is_sole_use: bool = True
    """Whether the source serves nothing but the value."""


def fuse_into_norms(program: Program) -> None:
    for step in program.steps():
        if step.operator is MATMUL:
            _store_reordered(program, step.operands[0])
    for step in program.steps():
        if step.operator is LAYER_NORM and len(step.outputs) == 1 and step.outputs[0].size:
            _take_on_sum(program, step)


def _store_reordered(program: Program, value: Value) -> None:
    rows = _rows_of(program, value)
    norm = producer(rows.source, LAYER_NORM)
    if rows.order is None:
        return
    if not norm or not rows.is_sole_use or len(norm.inputs) > 4:
        # A roll takes a copy for each of its parts, and a gather one in all.
        moves = upstream_steps([value], lambda each: each is rows.source)
        if sum(step.operator is CONCAT for step in moves) > 1:
            table = reshape(rows.source, (-1, value.shape[-1]))
            program.replace(value, gather(table, rows.order.reshape(value.shape[:-1])))
        return
    by_column = all(
        given.size == value.shape[-1] == given.shape[-1]
        for given in filter(None, norm.inputs[1:3])
        if given.ndim
    )
    if len(norm.outputs) == 1 and norm.attributes["axis"] == rows.source.ndim - 1 and by_column:
        targets = np.argsort(rows.order).astype(INT32)
        stored = LAYER_NORM.result(*norm.inputs, None, None, targets, **norm.attributes)
        program.replace(value, reshape(stored, value.shape))


def _take_on_sum(program: Program, norm: Step) -> None:
    x, axis = norm.operands[0], norm.attributes["axis"]
    is_shared = not program.has_one_user(x)
    if is_shared and not all(weight.constant for weight in norm.operands[1:]):
        return
    adding = producer(x, ELEMENTWISE)
    is_sum = adding and is_sum_of_operands(adding.attributes["expr"], len(adding.operands))
    terms = adding.operands if adding and is_sum else [x]

    def is_row(value: Value) -> bool:
        row = x.shape[axis:]
        return value.constant and value.shape[-len(row) :] == row and value.size == math.prod(row)

    shifts = list(filter(is_row, terms))
    wholes: list[tuple[Operand, Array | None]] = []
    for term in (term for term in terms if not is_row(term)):
        rows = _rows_of(program, term)
        if rows.order is not None and (axis < x.ndim - 1 or any(o is not None for _, o in wholes)):
            rows = _Rows(term)
        is_ordered = rows.order is None
        source: Operand = rows.source
        gemm = producer(rows.source, MATMUL)
        extras = list(filter(None, gemm.inputs[4:])) if gemm else []
        residuals = [extra for extra in extras if not is_row(extra)]
        if (
            gemm
            and extras
            and rows.is_sole_use
            and (term is x or program.has_one_user(term))
            and gemm.operands[0].dtype == x.dtype
            and is_sum_of_operands(gemm.attributes["epilogue"], 1 + len(extras))
            and len(residuals) <= (is_ordered and term is x)
        ):
            source = rebuilt(gemm, gemm.inputs[:4], epilogue=epilogue_for(source.dtype))
            attribute_to_nodes([source], gemm.nodes)
            shifts += filter(is_row, extras)
            wholes += [(residual, None) for residual in residuals]
        wholes.insert(0 if not is_ordered or term is x else len(wholes), (source, rows.order))

    is_idle = len(wholes) + len(shifts) == 1 and (wholes[0][1] is None or is_shared)
    fits = all((whole.size, whole.dtype) == (x.size, x.dtype) for whole, _ in wholes)
    if not 1 <= len(wholes) <= 2 or is_idle or not fits:
        return
    first, residual = (*(reshape(whole, x.shape) for whole, _ in wholes), None)[:2]
    wide = [reshape(cast(shift, compute_type(x.dtype)), [-1]) for shift in shifts]
    results = LAYER_NORM.results(
        *(first, *norm.inputs[1:3], residual),
        *(functools.reduce(add, wide) if wide else None, wholes[0][1], *norm.inputs[6:]),
        **norm.attributes,
        **({"total": x.dtype} if is_shared else {}),
    )
    program.replace(norm.outputs[0], results[0])
    if is_shared:
        program.replace(x, results[1])


def _rows_of(program: Program, value: Value) -> _Rows:
    """Look through the steps that only reorder rows. With none, the value is its own source."""
    steps = upstream_steps([value], lambda each: each.constant or not _moves_rows(each.step))
    made = [step.outputs[0] for step in steps]
    sources = {operand for step in steps for operand in step.operands}.difference(made)
    if len(sources) != 1 or (source := sources.pop()).size != value.size or not value.size:
        return _Rows(value)
    count = value.size // value.shape[-1]
    if count > MAX_REORDERED_ROWS:
        return _Rows(value)
    orders = {source: np.arange(count, dtype=INT32).reshape(source.shape[:-1])}
    for step in steps:
        orders[step.outputs[0]] = _moved(step, [orders[operand] for operand in step.operands])
    order = orders[value].ravel()
    if not np.bincount(order, minlength=count).all():
        return _Rows(value)
    is_sole_use = all(
        set(steps).issuperset(program.users(each)) and each not in program.outputs
        for each in (source, *made[:-1])
    )
    return _Rows(source, order if (np.diff(order) < 0).any() else None, is_sole_use)


def _moves_rows(step: Step | None) -> bool:
    if step is None or step.operator not in (RESHAPE, TRANSPOSE, SLICE, CONCAT):
        return False
    result, first = step.outputs[0], step.operands[0]
    if min(result.ndim, first.ndim) < 2 or first.shape[-1] != result.shape[-1]:
        return False
    if step.operator is TRANSPOSE:
        return bool(step.attributes["perm"][-1] == result.ndim - 1)
    if step.operator is SLICE:
        return bool(step.attributes["ranges"][-1] == range(result.shape[-1]))
    return step.operator is RESHAPE or step.attributes["axis"] < result.ndim - 1


def _moved(step: Step, orders: list[Array]) -> Array:
    if step.operator is RESHAPE:
        return orders[0].reshape(step.outputs[0].shape[:-1])
    if step.operator is TRANSPOSE:
        return orders[0].transpose(step.attributes["perm"][:-1])
    if step.operator is SLICE:
        return orders[0][np.ix_(*step.attributes["ranges"][:-1])]
    return np.concatenate(orders, step.attributes["axis"])
