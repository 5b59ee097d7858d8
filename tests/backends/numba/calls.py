"""A call of every operation, large enough to use helper threads."""

import hashlib

import numpy as np

import portakern as pk
import portakern_numba
from portakern._contract.fields import form_of
from tests.support import cases, checks
from tests.support.cases import Shape
from tests.support.targets import Target

NUMBA = Target("numba", "numba", np.asarray, np.asarray)
ROPE_KEY = "rope.rotate", "float32", "float32", "plain"  # What `check_rope` loads.


def prepare(call):
    return portakern_numba.OPERATIONS[call.name].prepare(form_of(call))


def run(call):
    """Run a record with no front end, and with nothing remembered."""
    return prepare(call)(call)


def check_rope():
    """Need just one kernel, which is quick to compile."""
    rng = np.random.default_rng(0)
    x = cases.normal(rng, (8, 1000, 64))
    checks.check_rope(NUMBA, x, *cases.tables(rng, (1000, 32)))


def digest(seed):
    """Hash the results, whose bits must not depend on who else is running."""
    rng, shape = np.random.default_rng(seed), Shape((1,), 4, 2, 150 + seed, 1100)
    dout, q, k, v = cases.backward_inputs(rng, shape)
    indices = NUMBA.run(pk.lightning_indexer, q, k, dout[..., 0], 200)
    results = [
        indices,
        NUMBA.run(pk.rope, q, *cases.tables(rng, (shape.q_len, shape.dim // 2))),
        NUMBA.run(pk.attention, q, k, v),
        NUMBA.run(pk.sparse_attention, q, k, v, indices),
        *checks.gradients(NUMBA, dout, q, k, v, causal=True),
        *checks.gradients(NUMBA, dout, q, k, v, indices),
    ]
    return hashlib.sha256(b"".join(x.tobytes() for x in results)).hexdigest()
