"""For every planned call: good arguments, and other values for each parameter."""

import inspect

import numpy as np

import portakern as pk

_rng = np.random.default_rng(0)


def _floats(*shape):
    return _rng.standard_normal(shape, np.float32)


def _ints(high, *shape):
    return _rng.integers(high, size=shape)


# Heads and tokens are equally many, so that either layout fits.
SHAPE = 2, 4, 4, 8
FUNCTIONS = [x for x in vars(pk).values() if hasattr(x, "__wrapped__")]

_REQUIRED = {
    **{name: _floats(*SHAPE) for name in ("x", "q", "k", "v", "dout", "out")},
    **{name: _floats(*SHAPE[:-1]) for name in ("lse", "weights")},
    **{name: _floats(9, 4) for name in ("cos", "sin")},
    **{name: _floats(8) for name in ("q_weight", "k_weight")},
    "outs": [_floats(*SHAPE), _floats(*SHAPE)],
    "lses": [_floats(*SHAPE[:-1]), _floats(*SHAPE[:-1])],
    "indices": _ints(4, 2, 4, 4, 4),
    "top_k": 3,
}
# Some options show their effect only beside another.
_GIVEN = {"causal": True, "bias": _floats(4, 4), "dropout": 0.25, "seed": 3}
_QUANTIZED = {name: _ints(9, *SHAPE).astype(np.int8) for name in "kv"}
_QUANTIZED |= {"k_scale": 0.5, "v_scale": 0.5}
# Others can be given only beside these.
_BESIDE = {"block_table": {"q_offset": 0}, "k_scale": _QUANTIZED, "v_scale": _QUANTIZED}
_BESIDE["block_size"] = {"bias": None, "indices": _ints(2, 2, 4, 4, 3)}
_SCALES = [None, 0.25, 2, np.array(0.75), _floats(*SHAPE[:-1]), _floats(1, 4, 1)]

OTHER_VALUES = {
    **{name: [-x] for name, x in _REQUIRED.items() if type(x) is np.ndarray},
    "outs": [_REQUIRED["outs"][::-1], _REQUIRED["outs"][:1]],
    "lses": [_REQUIRED["lses"][::-1], tuple(_REQUIRED["lses"][::-1])],
    "top_k": [2, 1],
    "block_size": [(1, 2), [1, 3], (np.int64(1), 2)],
    "causal": [False, 0],
    "window": [(1, 0), (0, 1), [2, None], (1, None)],
    "q_offset": [1, -1, -(2**70), np.array([1, -1]), np.array(1), [2, -2]],
    "bias": [_floats(4), _floats(2, 1, 1, 4), [1, 2, 3, 4]],
    "alibi_slopes": [_floats(4), [1, 2, 3, 4]],
    "dropout": [0, 0.5, np.array(0.75)],
    "seed": [0, 2**63 - 1, np.int8(4), np.array(5), [6]],
    "return_dbias": [True],
    "block_table": [_ints(2, 2, 1), [[1], [-1]], _ints(2, 1, 1).astype(np.uint8)],
    "k_scale": _SCALES,
    "v_scale": _SCALES,
    "key_range": [
        (1, None),
        (None, 1),
        (2, 3),
        (_ints(4, 2, 4), None),
        (0, [[1], [2]]),
    ],
    "mask": [_floats(4, 4), _floats(4) > 0, _floats(2, 1, 1, 4), _floats(4, 1) > 0],
    "scale": [1.0, 2, np.float32(0.5), np.array(0.25), np.array(0.75)],
    "softcap": [1.0, 0.5, np.array(0.25)],
    "sinks": [_floats(4), [1, 2, 3, 4]],
    "dlse": [_floats(*SHAPE[:-1])],
    "return_lse": [True],
    "return_scores": [True],
    "positions": [_ints(9, 4), _ints(9, 2, 4), [3, 2, 1, 0]],
    "offset": [1, 5, 6, -1, np.array([1, 2]), np.array([1, 6])],
    "rotary_dim": [4],
    "interleaved": [True],
    "inverse": [True],
    "eps": [0.5, 1, np.array(0.25)],
    "layout": ["bshd"],
    "backend": ["portable", "numba", "cupy"],
}


def parameters(function):
    return inspect.signature(function).parameters


def good_arguments(function, varied=None):
    """Give every parameter a value: its default, unless the `varied` one needs more."""
    good = {
        name: _REQUIRED[name] if x.default is x.empty else _GIVEN.get(name, x.default)
        for name, x in parameters(function).items()
    }
    return good | {n: x for n, x in _BESIDE.get(varied, {}).items() if n in good}


def other_values(function, name):
    """A new parameter fails here until it is given values above."""
    if name == "out" and parameters(function)[name].default is None:
        out = np.zeros(SHAPE, np.float32)
        return [(out, out.copy()) if function is pk.qk_norm_rope else out]
    return OTHER_VALUES[name]


def every_call(function):
    """Yield the good arguments, and then those with each other value."""
    yield good_arguments(function)
    for name in parameters(function):
        for value in other_values(function, name):
            yield good_arguments(function, name) | {name: value}
