"""What exported ViT, Swin, Llama, ResNet and DenseNet spell out takes no launch of its own."""

import numpy as np
import pytest

import musasim
from musasim import ops
from tests.ops.onnx_builder import Builder, by_onnxruntime, largest_error
from tests.ops.passes.exported import (
    BATCH,
    HEADS,
    TOKENS,
    WIDTH,
    attended,
    heads,
    linear,
    norm,
    normal,
)


def rolled(g, x, shift):
    return g.Concat(g.Slice(x, [shift], [99], [1]), g.Slice(x, [0], [shift], [1]), axis=1)


def test_a_block_of_shifted_windows(launches):
    g = Builder()
    x = norm(g, g.feed(normal(2, 2 * TOKENS, WIDTH)))
    windows = g.Reshape(rolled(g, norm(g, x), 3), [BATCH, TOKENS, WIDTH])

    def masked(scores):
        split = g.Reshape(g.Add(scores, normal(HEADS, TOKENS, TOKENS)), [2, 2, HEADS, TOKENS, -1])
        return g.Reshape(g.Add(split, normal(2, 1, TOKENS, TOKENS)), [BATCH, HEADS, TOKENS, -1])

    y = attended(g, *(heads(g, windows, seed) for seed in (1, 2, 3)), masked)
    x = g.Add(x, rolled(g, g.Reshape(y, [2, -1, WIDTH]), -3))
    block = ["layer_norm", "matmul", "attention", "matmul", "layer_norm", "matmul"]
    assert launches(g, g.Add(x, linear(g, norm(g, x), WIDTH))) == ["layer_norm", *block]


def test_sequence_first_attention_takes_no_copies(launches):
    g = Builder()
    x = g.Transpose(norm(g, g.feed(normal(BATCH, TOKENS, WIDTH))), perm=[1, 0, 2])
    joined = [
        g.Reshape(part, [TOKENS, BATCH * HEADS, -1])
        for part in g.Split(linear(g, x, 3 * WIDTH), outputs=3, axis=2, num_outputs=3)
    ]
    q, k, v = (
        g.Reshape(g.Transpose(y, perm=[1, 0, 2]), [BATCH, HEADS, TOKENS, -1]) for y in joined
    )
    assert launches(g, attended(g, q, k, v)) == ["layer_norm", "matmul", "attention", "matmul"]


@pytest.mark.parametrize("adjust", ["cap", "fill", "scale"])
def test_the_keys_keep_their_bias_where_the_softmax_would_not_take_it_away(launches, adjust):
    g = Builder()
    x, seen = norm(g, g.feed(normal(BATCH, TOKENS, WIDTH))), np.tri(TOKENS, dtype=bool)
    adjustments = {
        "cap": g.Tanh,
        "fill": lambda scores: g.Where(seen, scores, -1.0),
        "scale": lambda scores: g.Mul(scores, normal(TOKENS) / 4),
    }
    y = attended(g, *(heads(g, x, seed) for seed in (1, 2, 3)), adjustments[adjust])
    assert "attention" in launches(g, y)


def test_keys_that_are_an_output_keep_their_bias(launches):
    g = Builder()
    x = norm(g, g.feed(normal(BATCH, TOKENS, WIDTH)))
    q, k, v = (heads(g, x, seed) for seed in (1, 2, 3))
    assert "attention" in launches(g, attended(g, q, k, v), k)


def test_grouped_queries_with_a_rotary_embedding(launches):
    g = Builder()
    x, (cos, sin) = (
        norm(g, g.feed(normal(BATCH, TOKENS, WIDTH))),
        map(g.weight, normal(2, TOKENS, 8) / 2),
    )

    def rotated(y):
        turned = g.Concat(g.Neg(g.Slice(y, [4], [8], [3])), g.Slice(y, [0], [4], [3]), axis=3)
        return g.Add(g.Mul(y, cos), g.Mul(turned, sin))

    def repeated(y):
        copies = g.Expand(g.Unsqueeze(y, [2]), [BATCH, 2, 2, TOKENS, 8])
        return g.Reshape(copies, [BATCH, HEADS, TOKENS, 8])

    q, k, v = rotated(heads(g, x, 1)), rotated(heads(g, x, 2, 2)), heads(g, x, 3, 2)
    y = attended(g, q, repeated(k), repeated(v), lambda s: g.Add(s, normal(HEADS, 1, TOKENS)))
    assert launches(g, y) == ["layer_norm", "matmul", "rotary", "attention", "matmul"]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("turning", "normed", "expected"),
    [(8, True, ["reduce", "rotary"]), (6, False, ["rotary", "concat"]), (8, False, ["rotary"])],
)
def test_queries_and_keys_turn_together(launches, interleaved, turning, normed, expected):
    g = Builder(opset=23)
    x = norm(g, g.feed(normal(BATCH, TOKENS, WIDTH)))
    cos, sin = map(g.weight, normal(2, TOKENS, turning) / 2)

    def rotated(seed):
        y = heads(g, x, seed)
        y = g.RMSNormalization(y, normal(8, seed=seed), epsilon=0.5) if normed else y
        part, half = g.Slice(y, [0], [turning], [3]), turning // 2
        if interleaved:
            even, odd = (g.Slice(part, [start], [8], [3], [2]) for start in (0, 1))
            pairs = g.Concat(g.Unsqueeze(g.Neg(odd), [4]), g.Unsqueeze(even, [4]), axis=4)
            turned = g.Reshape(pairs, [0, 0, 0, -1])
        else:
            low, high = (g.Slice(part, [start], [start + half], [3]) for start in (0, half))
            turned = g.Concat(g.Neg(high), low, axis=3)
        part = g.Add(g.Mul(part, cos), g.Mul(turned, sin))
        return g.Concat(part, g.Slice(y, [turning], [8], [3]), axis=3)

    y = attended(g, rotated(1), rotated(2), heads(g, x, 3))
    assert launches(g, y) == ["layer_norm", "matmul", *expected, "attention", "matmul"]


def test_cosine_attention_finds_its_lengths_in_one_launch(launches):
    g = Builder(opset=18)
    x = linear(g, norm(g, g.feed(normal(BATCH, TOKENS, WIDTH))), 3 * WIDTH)
    x = g.Transpose(g.Reshape(x, [BATCH, TOKENS, 3, HEADS, -1]), perm=[2, 0, 3, 1, 4])
    *qk, v = (g.Gather(x, np.array(part)) for part in range(3))
    q, k = (g.Div(y, g.Max(g.ReduceL2(y, [3]), 1e-12)) for y in qk)
    found = launches(g, attended(g, q, k, v))
    assert found[1:-1] == ["matmul", "reduce", "elementwise", "elementwise", "attention"]


def test_a_gated_mlp_has_one_projection(launches):
    g = Builder()
    x = norm(g, g.feed(normal(BATCH, TOKENS, WIDTH)))
    gate, up = (g.MatMul(x, normal(WIDTH, 48, seed=seed) / 6) for seed in (1, 2))
    y = linear(g, g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), WIDTH, depth=48)
    assert launches(g, y) == ["layer_norm", "matmul", "elementwise", "matmul"]


def test_rows_that_repeat_are_no_reordering(launches):
    g = Builder()
    x = norm(g, g.feed(normal(BATCH, 6, WIDTH)))
    half = g.Slice(x, [0], [3], [1])
    assert "concat" in launches(g, linear(g, g.Concat(half, half, axis=1), WIDTH))


def conv(g, x, channels, features, side=1, **options):
    weights = normal(features, channels, side, side) / (side * channels**0.5)
    return g.Conv(x, weights, normal(features), **options)


def test_patches_and_a_widening_residual_block(launches):
    g = Builder()
    x = conv(g, g.feed(normal(2, 3, 20, 28)), 3, 8, 4, strides=[4, 4])
    main = conv(g, g.Relu(conv(g, x, 8, 16, 3, strides=[2, 2], pads=[1] * 4)), 16, 32)
    y = g.GlobalMaxPool(g.Relu(g.Add(main, conv(g, x, 8, 32, strides=[2, 2]))))
    assert launches(g, y)[:6] == ["elementwise", "matmul", "conv", "concat", "conv", "reduce"]


def test_dense_blocks_write_their_features_in_place(launches):
    g = Builder()
    features = [g.Relu(conv(g, g.feed(normal(1, 8, 5, 5)), 8, 8))]
    for count in range(1, 5):
        joined = g.Concat(*features, axis=1)
        features.append(conv(g, g.Relu(joined), 8 * count, 8))
    # The first feature has a reader of its own, so it alone is copied, and only once.
    assert launches(g, g.GlobalMaxPool(g.Concat(*features, axis=1))).count("concat") == 1


@pytest.mark.parametrize("case", ["sums", "residual"])
def test_an_overflow_inside_a_fused_step_is_found(rank, case):
    g = Builder()
    x = g.feed(np.full((2, 256), 20, np.float32))
    if case == "sums":
        # The product is 76,800, and its bias brings it back into range.
        y = g.Add(g.MatMul(x, np.full((256, WIDTH), 15, np.float32)), np.full(WIDTH, -6e4, "f4"))
    else:
        x = g.MatMul(x, np.full((256, WIDTH), 8, np.float32))
        x = g.Add(x, g.Add(g.MatMul(x, np.eye(WIDTH, dtype="f4")), normal(WIDTH)))
        y = g.Add(g.MatMul(g.Mul(x, 0.01), normal(WIDTH, WIDTH)), norm(g, x))
    model = g.model(g.MatMul(y, np.eye(WIDTH, dtype="f4")))
    with ops.Model(rank, model, precision="fp16") as loaded:
        plan = loaded.plan(g.feeds)
        plan.launch()
        with pytest.raises(musasim.UsageError, match="overflows float16"):
            plan.read()
        assert largest_error(*loaded.run(g.feeds).values(), *by_onnxruntime(model, g.feeds)) < 1e-4


@pytest.mark.parametrize(
    ("hidden", "ahead", "padded", "share"),
    [
        (-np.inf, 0, True, 0.75),
        (-np.inf, 200, True, 1),
        (-9.0, 0, False, 1),
        (-3e38, 0, False, 0.75),
        # Where padding hides all of a query's keys, it averages them all.
        (-3e38, 0, True, 1),
    ],
)
def test_keys_that_a_causal_mask_hides_are_not_visited(simulated, hidden, ahead, padded, share):
    simulated.device().weighs_tilings = False  # The share depends on the tiles.

    def operations(mask):
        g = Builder()
        q, k, v = (g.feed(np.zeros(shape, "f4")) for shape in ((256, 8), (8, 256), (256, 8)))
        seen = g.And(mask, g.feed(np.ones(256, bool))) if padded else mask
        y = g.MatMul(g.Softmax(g.Add(g.MatMul(q, k), g.Where(seen, 0.0, hidden))), v)
        with ops.Model(simulated, g.model(y), precision="fp16") as model:
            (step,) = (s for s in model.plan(g.feeds).profile() if s.operator == "attention")
        return step.costs[0].operations

    assert (
        operations(np.tri(256, k=ahead, dtype=bool)) / operations(np.ones((256, 256), bool))
        == share
    )


@pytest.mark.parametrize("tokens", [5, 70])
@pytest.mark.parametrize(
    ("behind", "bias", "is_read"), [(99, 0, False), (3, 0, True), (99, 1, True)]
)
def test_a_mask_that_is_only_causal_is_not_read(rank, tokens, behind, bias, is_read):
    g = Builder()
    q, k, v = (g.feed(normal(*shape)) for shape in ((tokens, 8), (8, tokens), (tokens, 4)))
    seen = np.tri(tokens, k=1, dtype=bool) & ~np.tri(tokens, k=-behind, dtype=bool)
    mask = np.where(seen, bias * normal(tokens, tokens), -np.inf).astype("f4")
    model = g.model(g.MatMul(g.Softmax(g.Add(g.Mul(g.MatMul(q, k), 0.3), mask)), v))
    with ops.Model(rank, model) as loaded:
        assert largest_error(*loaded.run(g.feeds).values(), *by_onnxruntime(model, g.feeds)) < 1e-4
        assert (loaded.plan(g.feeds).weight_bytes > 0) == is_read


def padding_mask(g, spelling):
    """As Hugging Face's models build it: picked element by element, and repeated for each query."""
    kept = g.Cast(g.feed((np.arange(TOKENS) < [[7], [5], [1], [6]]).astype(np.int64)), to=9)
    if spelling == "GatherND":
        picked = g.GatherND(kept, np.moveaxis(np.indices((BATCH, TOKENS)), 0, -1)[:, None, None])
    else:
        picked = g.Gather(g.Reshape(kept, [-1]), np.arange(BATCH * TOKENS).reshape(BATCH, 1, 1, -1))
    seen = g.And(np.tri(TOKENS, dtype=bool)[None, None], picked)
    return g.Where(g.Expand(seen, [BATCH, 1, TOKENS, TOKENS]), 0.0, float(np.finfo("f").min))


@pytest.mark.parametrize("spelling", ["Gather", "GatherND"])
def test_a_padding_mask_takes_one_launch(launches, spelling):
    g = Builder()
    x, mask = norm(g, g.feed(normal(BATCH, TOKENS, WIDTH))), padding_mask(g, spelling)
    for _ in range(2):
        x = attended(g, *(heads(g, x, seed) for seed in (1, 2, 3)), lambda s: g.Add(s, mask))
    layer = ["matmul", "attention", "matmul"]
    assert sorted(launches(g, x)) == sorted(["layer_norm", "elementwise", *layer, *layer])


@pytest.mark.parametrize("baked", [False, True])
def test_what_repeats_for_each_sample_is_stored_once(rank, launches, baked):
    g = Builder()
    x, windows = norm(g, g.feed(normal(BATCH, TOKENS, WIDTH))), normal(2, 1, TOKENS, TOKENS)
    mask = np.tile(windows, (2, 1, 1, 1)) if baked else g.Tile(windows, [2, 1, 1, 1])
    y = attended(g, *(heads(g, x, seed) for seed in (1, 2, 3)), lambda s: g.Add(s, mask))
    assert launches(g, y) == ["layer_norm", "matmul", "attention", "matmul"]
    scores = g.Add(g.feed(normal(BATCH, HEADS, TOKENS, TOKENS)), mask)
    with ops.Model(rank, g.model(scores)) as model:
        assert model.plan(g.feeds).weight_bytes == windows.nbytes


@pytest.mark.parametrize("shapes", [[(2, 3, 5), (3, 3, 5)], [(2, 1, 5), (1, 6, 3, 5)]])
def test_repeats_that_do_not_line_up(launches, shapes):
    g = Builder()
    terms = [
        g.Tile(g.feed(normal(*shape)), [6 // shape[0], *[1] * len(shape[1:])]) for shape in shapes
    ]
    assert launches(g, g.Add(*terms))
