"""`python -m portakern` and its `check`. test_packaging.py runs them installed."""

import inspect
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest

import portakern as pk
from portakern import _dispatch
from portakern.__main__ import main
from portakern._contract.backend import DeclinedError
from portakern._contract.fields import replace
from portakern._selfcheck import runner
from portakern._selfcheck.inputs import make_inputs
from tests.support.spies import intercept
from tests.support.targets import OPERATIONS


def decline(*_):
    raise DeclinedError("no driver; install one")


@pytest.fixture
def portable(monkeypatch):
    """The portable back end, with `check` cut down to one dtype and no repeats."""
    monkeypatch.setattr(runner, "FLOATS", {"float32": runner.FLOATS["float32"]})
    monkeypatch.setattr(runner, "_REPEATS", 1)
    return _dispatch.load("portable")


def test_status_gives_every_back_end_and_the_reason(monkeypatch, capsys):
    monkeypatch.setattr(_dispatch.load("cupy"), "describe", decline)
    assert main([]) == 0
    lines = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert lines.keys() == {"portakern", "numba", "cupy", "nki", "portable"}
    assert lines["cupy"] == "unavailable: no driver; install one"
    assert lines["numba"] == _dispatch.load("numba").describe()


@pytest.mark.parametrize("backend", ["numba", "portable"])
def test_check_runs_every_operation_dtype_and_shape(backend, capsys):
    assert main(["check", "--backend", backend]) == 0
    printed = capsys.readouterr().out
    assert f"{backend}: {(22 * 4 + 5 * 3) * 2} ok\n" in printed


@pytest.mark.parametrize("fault", [1e-3, np.nan])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_one_wrong_number_fails_the_check(portable, capsys, operation, fault):
    def faulty(honest, call):
        first, *rest = honest(call)
        first = first.copy()
        if first.dtype == np.int32:
            first[0, -1, -1, 0] = -1 if np.isnan(fault) else first[0, -1, -1, -1]
        else:
            first[0, -1, -1, 0] += fault
        return first, *rest

    word = operation.split("_")[-1]
    cases = {name: x for name, x in runner.CASES.items() if word in name and x.formula}
    with (
        mock.patch.object(runner, "CASES", cases),
        intercept("portable", faulty, [operation]),
    ):
        assert main(["check", "--backend", "portable"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert any(line.endswith("  MISMATCH") for line in lines)
    assert lines[-1] == "FAILED."


@pytest.mark.parametrize(
    ("change", "case"),
    [
        ({"bias": None, "return_dbias": False}, "biases"),
        ({"alibi_slopes": None}, "biases"),
        ({"q_offsets": None}, "biases"),
        ({"seed": 1}, "dropout"),
        ({"lse_rest": np.zeros((1, 1, 1), np.float32)}, "biases"),
        ({"bias": None, "return_dbias": False}, "grid"),
        ({"k_block": 25}, "blocks"),
    ],
    ids=lambda value: next(iter(value)) if type(value) is dict else "",
)
def test_a_backward_pass_that_misreads_an_option_fails(portable, capsys, change, case):
    def faulty(honest, call):
        return *honest(replace(call, **change))[:3], *honest(call)[3:]

    cases = {name: x for name, x in runner.CASES.items() if name.startswith(case)}
    with (
        mock.patch.object(runner, "CASES", cases),
        intercept("portable", faulty, [x for x in OPERATIONS if "backward" in x]),
    ):
        assert main(["check", "--backend", "portable"]) == 1
    assert "portable: 2 MISMATCH" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("field", "wrong"), [("block_table", 10), ("k_scale", 8), ("v_scale", 6)]
)
def test_a_misread_cache_fails(portable, monkeypatch, capsys, field, wrong):
    def faulty(honest, call):
        if (array := getattr(call.kv, field)) is None:
            return honest(call)
        return honest(replace(call, **{field: array[..., :1] + 0 * array}))

    cases = {name: x for name, x in runner.CACHES.items() if x.formula}
    monkeypatch.setattr(runner, "CASES", cases)
    with intercept("portable", faulty):
        assert main(["check", "--backend", "portable"]) == 1
    assert f" {wrong} MISMATCH" in capsys.readouterr().out


def test_a_merge_that_falls_back_fails_the_cpu_kernels(portable, monkeypatch, capsys):
    name = "attention, merged"
    monkeypatch.setattr(runner, "CASES", {name: runner.CASES[name]})
    monkeypatch.setattr(_dispatch, "_reported", set())
    monkeypatch.setattr(_dispatch.load("numba"), "merge_parts", decline)
    assert main(["check", "--backend", "numba"]) == 1
    assert "numba: 2 DECLINED" in capsys.readouterr().out
    assert main(["check", "--backend", "portable"]) == 0


def test_a_named_back_end_that_is_missing_fails(portable, monkeypatch, capsys):
    monkeypatch.setattr(portable, "describe", decline)
    assert main(["check", "--backend", "portable"]) == 1
    assert "no driver; install one" in capsys.readouterr().out


def test_a_declined_call_fails_unless_it_is_a_known_gap(portable, monkeypatch, capsys):
    with intercept("portable", decline, ["sparse_attention"]):
        command = ["check", "--backend", "portable", "qk_norm", "sparse"]
        assert main(command) == 1
        assert "portable: 4 ok, 6 DECLINED" in capsys.readouterr().out
        gaps = {*runner.SPARSE, "int8 pages, sparse"}
        monkeypatch.setitem(runner._UNSUPPORTED, "portable", gaps)
        assert main(command) == 0


def test_every_parameter_is_passed_to_every_operation():
    """And each one that may be a number or an array is passed as both."""
    passed = defaultdict(set)

    def noting(name, function):
        def call(*arguments, **options):
            bound = inspect.signature(function).bind(*arguments, **options)
            for parameter, value in bound.arguments.items():
                first = value[0] if type(value) is tuple else value
                passed[name, parameter].add(isinstance(first, np.ndarray))
            return function(*arguments, **options)

        return call

    names = {*OPERATIONS, "qk_norm_rope"}
    with mock.patch.multiple(pk, **{x: noting(x, getattr(pk, x)) for x in names}):
        for case in runner.CASES.values():
            case.call(make_inputs("decode", "float32"), "portable")
    wanted = {
        (x, y) for x in names for y in inspect.signature(getattr(pk, x)).parameters
    }
    assert wanted - passed.keys() == set()
    for name in "q_offset", "key_range", "seed", "k_scale", "v_scale":
        assert passed["attention", name] == {False, True}


@pytest.mark.parametrize(
    "field",
    ["softcap", "sinks", "mask", "behind", "stop", "starts", "positions", "dlse"],
)
def test_a_kernel_that_ignores_an_option_fails(field, capsys):
    def faulty(honest, call):
        return honest(replace(call, **{field: None}))

    names = "rope, options", "window", "mask"
    with intercept("numba", faulty):
        assert main(["check", "--backend", "numba", "--dtype", "float32", *names]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_it_runs_on_after_an_error_and_prints_versions(portable, capsys):
    with intercept("portable", lambda *_: 1 / 0, ["rope"]):
        assert main(["check", "--backend", "portable", "qk_norm", "unrounded"]) == 1
    printed = capsys.readouterr().out
    assert "portable: 4 ERROR, 2 ok" in printed
    assert "ZeroDivisionError" in printed
    assert f"numpy {np.__version__}" in printed


def test_a_name_that_selects_nothing_lists_the_cases():
    with pytest.raises(SystemExit, match="no case is selected; they are: rope;"):
        main(["check", "--backend", "portable", "nothing"])


def test_an_unknown_back_end_lists_the_choices(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--backend", "cuda"])
    assert "cupy" in capsys.readouterr().err
