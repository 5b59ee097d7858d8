"""Seeded searches over shapes, strides, dtypes and mixes of options."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import portakern as pk
from tests.support import caches, cases, checks
from tests.support.cases import VIEWS, Shape, in_layout, normal, tables, viewed

EXAMPLES, SLOW_EXAMPLES = 80, 20

# The larger lengths straddle the tiles of every back end.
lengths = st.integers(1, 20) | st.sampled_from([31, 33, 64, 65, 97, 127, 129, 200])
head_sizes = st.sampled_from([8, 13, 16, 24, 32, 40, 64])
batches = st.sampled_from([(1,), (), (2,), (3,), (2, 2)])


class Choices:
    """The draws of one example. Hypothesis makes choices, and NumPy the values."""

    def __init__(self, draw, target):
        self.draw, self.lacks = draw, target.lacks
        self.rng = np.random.default_rng(draw(st.integers(0, 2**16)))
        self.dtype = self.one_of(*target.dtypes)
        self.layout = self.one_of("bhsd", "bshd")
        self.eight_bits = target.eight_bits

    def one_of(self, *values):
        return self.draw(st.sampled_from(values))

    def shape(self):
        kv_heads, group = self.one_of(1, 2, 3), self.one_of(1, 2, 3, 5)
        sizes = lengths, lengths, head_sizes, st.none() | head_sizes
        heads = kv_heads * group, kv_heads
        return Shape(self.draw(batches), *heads, *map(self.draw, sizes))

    def broadcasting(self, *shape):
        return tuple(self.one_of(size, 1) for size in shape)

    def integers(self, low, high, shape):
        dtype = self.one_of("int64", "int32", "int16", "uint16", "uint64")
        low = max(low, np.iinfo(dtype).min)
        return self.rng.integers(low, high + 1, shape).astype(dtype)

    def int_or_array(self, low, high, *shape):
        if self.one_of("int", "array") == "int":
            return self.draw(st.integers(low, high))
        return self.integers(low, high, self.broadcasting(*shape))

    def some_of(self, **makers):
        return {name: make() for name, make in makers.items() if self.one_of(0, 1)}

    def ranges(self, shape):
        queries, kv_len = (*shape.batch, shape.q_len), shape.kv_len
        options = self.some_of(
            causal=lambda: True,
            q_offset=lambda: self.int_or_array(
                -9, kv_len + 3, *self.one_of(shape.batch, queries)
            ),
            start=lambda: self.int_or_array(-3, kv_len // 2, *queries),
            stop=lambda: self.int_or_array(kv_len // 3, kv_len + 3, *queries),
        )
        if "stop" in options:
            options.setdefault("q_offset", kv_len - shape.q_len)
        options["key_range"] = options.pop("start", None), options.pop("stop", None)
        return options

    def pairs(self, shape):
        return self.broadcasting(*shape.lse, shape.kv_len)[self.one_of(0, -2, -1) :]

    def mask(self, shape):
        size, kind = self.pairs(shape), self.one_of("bool", "float32", self.dtype)
        if kind == "bool":
            return self.rng.random(size) < 0.7
        return cases.float_mask(self.rng, size, kind)

    def softmax(self, shape):
        return self.some_of(
            scale=lambda: self.one_of(0.1, 0.25, -0.2),
            sinks=lambda: normal(self.rng, shape.q_heads),
        )

    def scoring(self, shape):
        side = st.none() | st.integers(0, 40)
        options = (self.ranges(shape) | self.softmax(shape)) | self.some_of(
            window=lambda: (self.draw(side), self.draw(side)),
            mask=lambda: self.mask(shape),
            softcap=lambda: self.one_of(0.7, 30.0),
            bias=lambda: cases.bias(
                self.rng, self.pairs(shape), self.one_of("float32", self.dtype)
            ),
            alibi_slopes=lambda: cases.alibi_slopes(shape.q_heads) / 4,
        )
        if "dropout" not in self.lacks and self.one_of(0, 1):
            options["dropout"] = self.one_of(0.1, 0.5)
            options["seed"] = self.int_or_array(0, 2**15 - 1, 1)
        return options

    def pattern(self, shape):
        """Return indices and options."""
        sizes = st.sampled_from([1, 2, 7, 16, 64, 100])
        block_size = (1, 1) if self.one_of(0, 1) else self.draw(st.tuples(sizes, sizes))
        slots = -(-self.draw(lengths) // block_size[1]) + self.one_of(0, 2)
        outer = shape._replace(batch=self.broadcasting(*shape.batch))
        heads = self.one_of(shape.kv_heads, 1)
        indices = cases.key_lists(self.rng, outer, slots, heads, block_size)
        options = self.ranges(shape) | self.softmax(shape) | {"block_size": block_size}
        if block_size == (1, 1) and self.one_of(0, 1):
            size = self.broadcasting(*shape.lse, slots)[self.one_of(0, -2, -1) :]
            options["bias"] = cases.bias(self.rng, size, self.dtype)
        return indices, options

    def rotation(self, shape):
        """Return tables and options."""
        half = self.draw(st.integers(0, shape.dim // 2))
        options = {"rotary_dim": 2 * half, "interleaved": self.one_of(False, True)}
        tokens = (*self.broadcasting(*shape.batch), shape.q_len)
        leading = (shape.q_len + 9,)
        form = self.one_of("offset", "positions", "own-rows")
        if form == "offset":
            options["offset"] = self.int_or_array(0, 9, *shape.batch)
        elif form == "positions":
            options["positions"] = self.integers(0, shape.q_len + 8, tokens)
        else:
            leading = tokens
        dtype = self.one_of("float32", self.dtype)
        return tables(self.rng, (*leading, half), dtype), options

    def cache(self, shape, whole=False):
        """Return the shape with the cache's length, then k, v and their options."""
        stored = self.one_of(self.dtype, *self.eight_bits)
        page_size = self.one_of(1, 2, 3, 7, 16, 17, 64, 300, None)
        if page_size is None:
            cache = caches.contiguous(self.rng, shape, stored, whole)
        else:
            holes = self.one_of(0, 0.3)
            cache = caches.paged(self.rng, shape, page_size, stored, whole, holes)
            table = cache.block_table.astype(self.one_of("int32", "int64"))
            cache = cache._replace(block_table=table)
            shape = shape._replace(kv_len=table.shape[-1] * page_size)
        if cache.k_scale is not None:
            kept = tuple(map(slice, self.broadcasting(*cache.k_scale.shape)))
            cache = cache._replace(k_scale=cache.k_scale[kept])
        return shape, *cache.arguments(self.layout)

    def check(self, check, target, arguments, options):
        """Give each array a memory layout of its own, and check the call."""
        call = arguments, options | {"layout": self.layout}
        arguments, options = viewed(lambda x: VIEWS[self.one_of(*VIEWS)](x), call)
        check(target, *arguments, **options)


def rope(choices, shape):
    x = cases.qkv(choices.rng, shape, choices.dtype, layout=choices.layout)[0]
    rows, options = choices.rotation(shape)
    options["inverse"] = choices.one_of(False, True)
    return checks.check_rope, (x, *rows), options


def qk_norm_rope(choices, shape):
    rng, xs, weights = choices.rng, [], []
    for heads in (shape.q_heads, shape.kv_heads):
        x = normal(rng, (*shape.batch, heads, shape.q_len, shape.dim), choices.dtype)
        xs.append(in_layout(x, choices.layout))
        weights.append(normal(rng, choices.one_of(1, heads) * shape.dim))
    rows, options = choices.rotation(shape)
    return checks.check_qk_norm_rope, (*xs, *weights, *rows), options


def attention(choices, shape):
    inputs = cases.qkv(choices.rng, shape, choices.dtype, layout=choices.layout)
    return checks.check_attention, inputs, choices.scoring(shape)


def attention_weights(choices, shape):
    inputs = cases.qkv(choices.rng, shape, choices.dtype, layout=choices.layout)
    return checks.check_weights, inputs[:2], choices.scoring(shape)


def attention_backward(choices, shape):
    rng = choices.rng
    inputs = cases.backward_inputs(rng, shape, choices.dtype, layout=choices.layout)
    options = choices.some_of(dlse=lambda: normal(rng, shape.lse))
    return checks.check_backward, inputs, choices.scoring(shape) | options


def lightning_indexer(choices, shape):
    rng = choices.rng
    inputs = cases.indexer_inputs(rng, shape, choices.dtype, layout=choices.layout)
    return checks.check_indexer, (*inputs, choices.draw(lengths)), choices.ranges(shape)


def sparse_attention(choices, shape):
    inputs = cases.qkv(choices.rng, shape, choices.dtype, layout=choices.layout)
    indices, options = choices.pattern(shape)
    return checks.check_sparse, (*inputs, indices), options


def sparse_attention_backward(choices, shape):
    _, inputs, _ = attention_backward(choices, shape)
    indices, options = choices.pattern(shape)
    options |= choices.some_of(dlse=lambda: normal(choices.rng, shape.lse))
    return checks.check_backward, (*inputs, indices), options


def cached_attention(choices, shape):
    q = cases.qkv(choices.rng, shape, choices.dtype, layout=choices.layout)[0]
    shape, k, v, options = choices.cache(shape)
    options |= {"q_offset": shape.kv_len // 2} | choices.scoring(shape)
    return checks.check_attention, (q, k, v), options


def cached_lightning_indexer(choices, shape):
    _, (q, _, weights, top_k), _ = lightning_indexer(choices, shape)
    shape, k, _, options = choices.cache(shape, whole=True)
    options.pop("v_scale", None)
    options |= {"q_offset": shape.kv_len // 2} | choices.ranges(shape)
    return checks.check_indexer, (q, k, weights, top_k), options


def cached_sparse_attention(choices, shape):
    shape, k, v, options = choices.cache(shape)
    check, (q, _, _, indices), pattern = sparse_attention(choices, shape)
    return (
        check,
        (q, k, v, indices),
        options | {"q_offset": shape.kv_len // 2} | pattern,
    )


@pytest.mark.parametrize(
    "operation",
    [
        rope,
        qk_norm_rope,
        attention,
        attention_backward,
        attention_weights,
        lightning_indexer,
        sparse_attention,
        sparse_attention_backward,
        cached_attention,
        cached_lightning_indexer,
        cached_sparse_attention,
    ],
)
def test_agrees_with_the_oracle(target, operation):
    name = operation.__name__.removeprefix("cached_")
    target.require(getattr(pk, name))
    if name != operation.__name__ and "block_table" in target.lacks:
        pytest.skip(f"{target.name} takes no cache")

    @settings(
        max_examples=SLOW_EXAMPLES if target.slow else EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def search(data):
        choices = Choices(data.draw, target)
        check, arguments, options = operation(choices, choices.shape())
        choices.check(check, target, arguments, options)

    search()
