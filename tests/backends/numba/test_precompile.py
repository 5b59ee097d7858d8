"""``python -m portakern compile``, and the list of kernels that it works from."""

import signal
import subprocess
import sys
from functools import partial
from itertools import product
from unittest import mock

import pytest

import portakern as pk
from portakern import _precompile
from portakern.__main__ import main
from portakern._selfcheck.cases import CASES, EIGHT_BIT_CASES
from portakern._selfcheck.inputs import SHAPES, make_inputs
from portakern_numba.launch import catalogue, merge
from portakern_numba.runtime.loading import EXCHANGE, SHARING, key_of
from tests.support.spies import spy_on_loads

PLANNERS = [
    "attention",
    "attention_kernels",
    "backward",
    "indexer",
    "merge",
    "neighbors",
    "rope",
]


def loads_by_operation(dtype):
    """Run the self-check's calls, and yield each one's name, dtypes and kernels."""
    found = []

    def noting(name, function, *arguments, **options):
        merge._prepare.cache_clear()
        with spy_on_loads(*PLANNERS) as loads:
            results = function(*arguments, **options)
        stored = {str(getattr(x, "dtype", dtype)) for x in arguments[:3]}
        found.append((name, stored, {key_of(*load) for load in loads}))
        return results

    names = _precompile.OPERATIONS
    spies = {name: partial(noting, name, getattr(pk, name)) for name in names}
    with mock.patch.multiple(pk, **spies):
        for name, shape in product(CASES, SHAPES):
            if not (dtype == "float64" and name in EIGHT_BIT_CASES):
                CASES[name].call(make_inputs(shape, dtype), "numba")
    return found


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_an_operation_loads_only_what_is_listed_for_it(dtype):
    found = loads_by_operation(dtype)
    assert {name for name, _, _ in found} == catalogue.CATALOGUE.keys()
    for name, stored, loads in found:
        assert loads
        assert loads <= set(catalogue.list_kernels([name], stored)), name
    if dtype == "float32":
        dtypes = dtype, "int8", "float8_e4m3fn"
        listed = set(catalogue.list_kernels(catalogue.CATALOGUE, dtypes))
        assert listed == {SHARING, EXCHANGE}.union(*(loads for *_, loads in found))


@pytest.mark.parametrize("instruction", [None, "emulated"])
def test_kernels_of_pairs_are_listed_where_they_are_used(monkeypatch, instruction):
    target = catalogue.TARGET._replace(pair_product=instruction)
    monkeypatch.setattr(catalogue, "TARGET", target)
    listed = catalogue.list_kernels(catalogue.CATALOGUE, ["bfloat16"])
    names = "attention.attend", "backward.differentiate", "indexer.score"
    for name, extras in product(names, (False, True)):
        assert key_of(name, "float32", None, extras) in listed
        assert (key_of(name, "float32", "bfloat16", extras) in listed) == bool(
            instruction
        )


def test_it_fills_the_cache_once_and_a_call_then_compiles_nothing(
    python, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("PORTAKERN_CACHE_DIR", str(tmp_path))
    arguments = "compile", "--dtype", "float32", "rope"
    command = [sys.executable, "-m", "portakern", *arguments]
    _, *progress, _ = subprocess.check_output(command, text=True).splitlines()
    counts, names = zip(*(line.split(": ") for line in progress), strict=True)
    assert counts == tuple(f"compiled {n} of 3" for n in (1, 2, 3))
    assert set(names) == {"rope.rotate float32 float32 plain", "sharing", "exchange"}
    assert len(list(tmp_path.iterdir())) == 3

    assert main(arguments) == 0
    assert "compiled" not in capsys.readouterr().out
    script = """
        import sys
        from tests.backends.numba.calls import check_rope
        check_rope()
        print("numba" in sys.modules)
    """
    assert python(script) == "False\n"


@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_its_workers_end_with_it(tmp_path, monkeypatch, stop, status):
    monkeypatch.setenv("PORTAKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PORTAKERN_NUM_THREADS", "1")
    script = """if True:
        import signal, sys, portakern_numba
        from portakern.__main__ import main
        signal.signal(signal.SIGINT, signal.default_int_handler)
        slow = portakern_numba.list_kernels(["attention_backward"], ["float32"])[0]
        portakern_numba.list_kernels = lambda *_: [("sharing",), slow]
        sys.exit(main(["compile"]))
    """
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", script], text=True, **pipes
    ) as process:
        assert any(line.startswith("compiled 1 of 2") for line in process.stdout)
        process.send_signal(stop)
        _, errors = process.communicate(timeout=120)  # Workers hold the pipes too.
    assert process.returncode == status
    assert "Traceback" not in errors
    assert len(list(tmp_path.iterdir())) == 1


def test_a_cache_that_cannot_be_written_fails(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PORTAKERN_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr("portakern_numba.list_kernels", lambda *_: [SHARING])
    assert main(["compile"]) == 1
    assert f"cannot write to {tmp_path / 'file'}; set PORTA" in capsys.readouterr().err


def test_an_unknown_operation_lists_the_choices(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compile", "softmax"])
    assert "'softmax' is none of rope, " in capsys.readouterr().err
