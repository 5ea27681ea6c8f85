"""Parts of a transformer, as exporters spell them."""

import numpy as np

BATCH, TOKENS, HEADS, WIDTH = 4, 7, 4, 32


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def linear(g, x, columns, seed=0, depth=WIDTH):
    return g.Add(g.MatMul(x, normal(depth, columns, seed=seed) / 6), normal(columns, seed=seed))


def norm(g, x):
    return g.LayerNormalization(x, normal(WIDTH, seed=8), normal(WIDTH, seed=9))


def heads(g, x, seed, count=HEADS):
    projected = linear(g, x, count * WIDTH // HEADS, seed)
    return g.Transpose(g.Reshape(projected, [BATCH, TOKENS, count, -1]), perm=[0, 2, 1, 3])


def attended(g, q, k, v, adjust=lambda scores: scores):
    scores = adjust(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 0.3))
    mixed = g.Transpose(g.MatMul(g.Softmax(scores), v), perm=[0, 2, 1, 3])
    return linear(g, g.Reshape(mixed, [BATCH, TOKENS, WIDTH]), WIDTH, 4)
