"""Each field is declared once: its axes by its record, its support by each back end."""

from contextlib import suppress
from unittest import mock

import numpy as np
import pytest

import portakern as pk
from portakern import _dispatch
from portakern._contract.fields import (
    FIELDS,
    arrays_of,
    fields_of,
    flatten,
    options_set,
)
from tests.support import arguments
from tests.support.arguments import FUNCTIONS, good_arguments
from tests.support.spies import forget_plans, spy_on

ORIGIN = {"first_head", "first_query", "first_key"}  # Only Dask sets these.


@pytest.fixture(scope="module")
def calls():
    """The records that all the values of all public parameters are lowered to."""
    with spy_on("portable") as calls:
        for function in FUNCTIONS:
            for given in arguments.every_call(function):
                named = {"backend": "portable"} if "backend" in given else {}
                with suppress(TypeError, ValueError):
                    function(**given | named)
    return calls


def test_a_fields_name_is_unique_in_its_call(calls):
    def count(record):
        return sum(count(x) if hasattr(x, "_fields") else 1 for x in record)

    assert {type(call) for call in calls} == FIELDS.keys()
    assert all(count(call) == len(flatten(call)) for call in calls)


def test_every_array_has_the_axes_that_its_field_declares(calls):
    for call in calls:
        arrays, sizes = arrays_of(call), {}
        assert arrays.keys() == {n for n, x in flatten(call).items() if np.ndim(x)}
        for name, array in arrays.items():
            axes, broadcasts, *_ = fields_of(call)[name]
            for axis, broadcast, size in zip(
                axes, broadcasts, array.shape, strict=True
            ):
                if axis not in ("dim", "channels") and not (broadcast and size == 1):
                    assert sizes.setdefault(axis, size) == size, (name, axis)


@pytest.mark.parametrize("backend", _dispatch.MODULES)
def test_back_ends_declare_only_fields_that_exist(calls, backend):
    kinds = {call.name: type(call) for call in calls}
    for name, operation in _dispatch.load(backend).OPERATIONS.items():
        assert set(operation.fields.split()) <= FIELDS[kinds[name]].keys()


@pytest.mark.parametrize("backend", ["portable", "numba", "cupy"])
def test_these_back_ends_support_all_that_a_public_call_can_set(calls, backend):
    for call in calls:
        if call.name == "attention_weights" and backend != "portable":
            continue  # It is always array code.
        fields = _dispatch.load(backend).OPERATIONS[call.name].fields.split()
        assert options_set(call).keys() - {"out", "q_out", "k_out"} <= set(fields)
        assert call.name == "rope" or ORIGIN.issubset(fields)


@pytest.fixture
def _as_if_new():
    forget_plans()
    with mock.patch.object(_dispatch, "_reported", set()):
        yield
    forget_plans()


@pytest.mark.usefixtures("_as_if_new")
@pytest.mark.parametrize(
    ("field", "option"),
    [
        ("softcap", {"softcap": 0.5}),
        ("start", {"key_range": (0, None)}),
        ("q_offsets", {"q_offset": [1, 2]}),
        ("sinks", {"sinks": [1, 2, 3, 4]}),
        ("return_lse", {"return_lse": True}),
    ],
)
def test_a_call_that_sets_an_unsupported_field_is_declined(field, option):
    operations, good = _dispatch.load("numba").OPERATIONS, good_arguments(pk.attention)
    fields = " ".join(set(operations["attention"].fields.split()) - {field})
    lacking = {"attention": operations["attention"]._replace(fields=fields)}
    with mock.patch.dict(operations, lacking):
        pk.attention(**good | {"backend": "numba"})
        with pytest.raises(pk.BackendError, match=f"does not support {field}$"):
            pk.attention(**good | option | {"backend": "numba"})
        with pytest.warns(pk.FallbackWarning, match=f"does not support {field}"):
            results = pk.attention(**good | option)
    expected = pk.attention(**good | option | {"backend": "portable"})
    np.testing.assert_equal(results, expected)


@pytest.mark.usefixtures("_as_if_new")
def test_a_dtype_that_a_back_end_would_misread_is_declined():
    q = np.ones((2, 4), np.float32)
    k = q.astype(np.float16)
    with (
        mock.patch.object(_dispatch.load("numba"), "DTYPES", ["float32"]),
        pytest.raises(pk.BackendError, match="does not support k in float16"),
    ):
        pk.attention(q, k, k, backend="numba")
