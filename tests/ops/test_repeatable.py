"""One call gives the same bits every time, on any number of threads."""

import pytest

import portakern as pk
from portakern import _threads
from tests.support import cases
from tests.support.cases import Shape, normal
from tests.support.checks import gradients


@pytest.fixture(autouse=True)
def _default_threads(monkeypatch):
    monkeypatch.setattr(_threads, "_count", None)
    for name in _threads._VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    "shape", [Shape((1,), 4, 1, 300, 400), Shape((1,), 8, 1, 1, 20_000)], ids=str
)
def test_bits_do_not_depend_on_threads(target, rng, shape):
    if target.slow:
        shape = shape._replace(q_len=min(shape.q_len, 140), kv_len=shape.kv_len // 8)
    dout, q, k, v = cases.backward_inputs(rng, shape)
    weights, norm = normal(rng, shape.lse), normal(rng, (2, shape.dim))
    rows = cases.tables(rng, (shape.kv_len, shape.dim // 2))

    def results(threads):
        pk.set_num_threads(threads)
        picks = target.run(pk.lightning_indexer, q, k, weights, 999, return_scores=True)
        found = [
            *picks,
            *target.run(pk.qk_norm_rope, k, v, *norm, *rows),
            *target.run(pk.attention, q, k, v, causal=True, return_lse=True),
            *gradients(target, dout, q, k, v, causal=True),
        ]
        if "sparse_attention" in target.operations:
            found.append(target.run(pk.sparse_attention, q, k, v, picks[0][..., :200]))
        return [x.tobytes() for x in found]

    expected = results(1)
    for threads in [2, 7] if target.backend == "numba" else [2]:
        assert results(threads) == expected


@pytest.mark.parametrize(
    ("q_heads", "block_size", "slots"),
    [(2, (1, 1), 20), (2, (1, 1), 600), (32, (1, 1), 300), (2, (32, 32), 12)],
    ids=str,
)
def test_nor_do_those_of_sparse_gradients(target, rng, q_heads, block_size, slots):
    """Indices repeat, and every query lists the first key."""
    q_len = (1200 if target.backend == "numba" else 100) * 2 // q_heads
    shape = Shape((1,), q_heads, 2, q_len, 400, 16)
    inputs = cases.backward_inputs(rng, shape)
    indices = cases.key_lists(rng, shape, slots, 1, block_size)
    indices[..., :2] = 0
    options = {"block_size": block_size}
    if slots == 20:
        options |= {"bias": normal(rng, slots), "return_dbias": True}

    def results(threads):
        pk.set_num_threads(threads)
        return [x.tobytes() for x in gradients(target, *inputs, indices, **options)]

    expected = results(1)
    for threads in [2, 2, 7] if target.backend == "numba" else [2]:
        assert results(threads) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"PORTAKERN": "3", "NUMBA": "4", "OMP": "5"}, 3),
        ({"NUMBA": "4", "OMP": "5"}, 4),
        ({"PORTAKERN": "", "NUMBA": "many", "OMP": "5,2"}, 5),
    ],
)
def test_variables_set_the_default(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_NUM_THREADS", value)
    assert pk.get_num_threads() == expected


def test_bad_thread_counts(monkeypatch):
    with pytest.raises(ValueError, match="at least 1"):
        pk.set_num_threads(0)
    with pytest.raises(TypeError, match="must be an int"):
        pk.set_num_threads(2.0)
    monkeypatch.setenv("PORTAKERN_NUM_THREADS", "-2")
    with pytest.raises(ValueError, match="PORTAKERN_NUM_THREADS must be"):
        pk.get_num_threads()
