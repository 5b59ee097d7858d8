"""The benchmark harness runs, on small shapes. No test here judges a time."""

import json
import math
import shutil
import subprocess
from dataclasses import replace

import docutils.core
import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel

import portakern as pk
from benches import __main__ as harness
from benches import duels
from benches.duels import growing_cache, neighbors, pair_bias, product, steps
from benches.harness import fresh, race, timing
from benches.harness.checking import WrongResultError
from benches.harness.section import Settings
from benches.peers import open_vino, sparse
from benches.peers.base import Peer, to_numpy
from benches.report import __main__ as report
from benches.report.tables import terminal_line
from benches.sections import (
    agreement,
    bfloat16,
    cache_memory,
    finetune,
    grid_memory,
    memory,
    release,
    scaling,
    sweep,
    targets,
    training_memory,
    workloads,
)
from tests.support.spies import spy_on

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.script", "ignore:flex_attention called without"
)

ONCE = Settings("numba", timing.Effort(rounds=1, turn_seconds=0), True, ())


def shrink(work):
    if work.grid:
        grid = (16, 24) if len(work.grid) == 2 else (8, 8, 8)
        sizes = dict.fromkeys(("q_len", "kv_len"), math.prod(grid))
        return replace(work, **sizes, q_heads=2, kv_heads=2, grid=grid, kernel_size=3)
    return replace(
        work,
        batch=min(work.batch, 2),
        q_len=min(work.q_len, 40),
        kv_len=40 if work.q_len == work.kv_len else 70,
        dim=16,
        top_k=min(work.top_k, 8),
        window=work.window and 7,
        block_size=min(work.block_size, 2),
    )


def small(case):
    return case._replace(work=shrink(case.work))


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(timing, "_LONGEST_PAUSE", 0)


@pytest.fixture(autouse=True)
def _flex_attention_uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(autouse=True)
def _small_duels(monkeypatch):
    for name, duel in duels.BY_NAME.items():
        if duel.work.q_len > 1 or duel.work.kv_len > 128:
            monkeypatch.setitem(duels.BY_NAME, name, small(duel))
    monkeypatch.setattr(pair_bias, "_CHUNK_ROWS", 1)
    monkeypatch.setattr(product, "_SIZE", 64)
    monkeypatch.setattr(neighbors, "_CHUNK_BYTES", 1 << 17)
    monkeypatch.setattr(steps, "_CHUNK_QUERIES", 200)


def test_every_kind_of_sweep_point_agrees_with_its_peers():
    points = sweep.points()
    assert len({point.name for point in points}) == len(points)
    kinds = ("mask", "softcap", "bshd", "float16", "float64", "q_len=3", "threads")
    for point in points:
        if any(kind in point.name for kind in kinds):
            assert race.race(small(point), ONCE)["peers"]


def test_the_bfloat16_cases_agree_with_their_peers(monkeypatch):
    monkeypatch.setattr(targets, "CASES", [small(case) for case in targets.CASES])
    rows = {row["name"]: row for row in bfloat16.run(ONCE)}
    assert {row["workload"]["dtype"] for row in rows.values()} == {"bfloat16"}
    for name in ("encoder", "video", "causal, bfloat16"):
        assert ("OpenVINO" in rows[name]["peers"]) == open_vino.has_bfloat16()
        assert name in terminal_line("bfloat16", rows[name])


def test_a_run_becomes_tables_and_charts(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(harness, "QUICK", ONCE.effort)
    monkeypatch.setattr(targets, "CASES", [small(case) for case in targets.CASES])
    monkeypatch.setattr(sweep, "points", lambda: targets.CASES[:3])
    monkeypatch.setattr(scaling, "SERIES", {"dense": shrink(scaling.SERIES["dense"])})
    monkeypatch.setattr(agreement, "LARGE_INDEXER", shrink(memory.LARGE_INDEXER))
    monkeypatch.setattr(memory, "CASES", {"small": (scaling.SERIES["dense"], 64e6)})
    work, stored = cache_memory.CASES["sparse, int8 pages"]
    monkeypatch.setattr(cache_memory, "CASES", {"pool": (shrink(work), stored)})
    monkeypatch.setattr(training_memory, "WORK", shrink(training_memory.WORK))
    monkeypatch.setattr(training_memory, "PEERS", {"SDPA": pair_bias.SDPA})
    monkeypatch.setattr(grid_memory, "WORK", grid_memory.on_grid(8, 16))
    path = tmp_path / "cpu.json"
    sections = ["targets", "workloads", "sweep", "scaling", "agreement", "memory"]
    sections += "serving", "cache_memory", "patterns"
    harness.main(["--quick", f"--json={path}", *(f"-s{name}" for name in sections)])
    harness.main(["import", "NumPy", "-sstartup", "-sgrid_memory", f"--json={path}"])
    assert "tiny decode" in capsys.readouterr().out

    results = json.loads(path.read_text())
    assert len(results["targets"]) == len(targets.CASES)
    duelled = results["workloads"] + results["serving"] + results["patterns"]
    assert [row["name"] for row in duelled] == list(duels.BY_NAME)
    assert all(row["speedup"] > 0 for row in duelled)
    (_, ours, sdpa), (pool,) = results["memory"], results["cache_memory"]
    assert pool["results"] == 2 * 32 * 16 * 2
    assert (ours["target"], sdpa["target"]) == (200e6, None)
    assert ours["results"] == sdpa["results"] == 4 * (4 * 2 * 4 * 40 * 16 + 4 * 40 * 40)
    (grid,) = results["grid_memory"]
    assert (grid["inputs"], grid["results"]) == (128 * (2048 + 4 * 49), 128 * 2048)
    assert grid["ratio"] == pytest.approx(1 + grid["extra"] / (128 * (4096 + 4 * 49)))
    assert results["startup"][0]["loaded"] == []
    assert results["agreement"][0]["same_keys"] == 1
    report.main([str(path)])
    assert "<svg" in (tmp_path / "speedups.svg").read_text()
    for name in (
        "machine",
        "targets",
        "workloads",
        "startup",
        "sweep",
        "sweep_slowest",
        "grid_memory",
    ):
        text = (tmp_path / f"{name}.txt").read_text(encoding="utf-8")
        tree = docutils.core.publish_doctree(text, settings_overrides={"halt_level": 2})
        assert tree.children


def test_a_fine_tune_learns_on_both_sides(monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    encoder = BertModel(BertConfig(vocab_size=16, num_hidden_layers=1, **sizes))
    texts = [4 * i + torch.randint(4, (200,)) for i in range(4)]
    monkeypatch.setattr(finetune, "load", lambda: (encoder, texts))
    monkeypatch.setattr(finetune, "CASES", {"small": (4, 12)})
    with spy_on("numba") as calls:
        (row,) = finetune.run(ONCE)
    assert [call.scoring.dropout for call in calls].count(0.1) == 2 * finetune._STEPS
    assert all(last < first / 2 for first, last in row["losses"].values())
    assert "4 x 12" in terminal_line("finetune", row)


def test_a_wrong_result_is_never_timed(monkeypatch):
    case = small(targets.CASES[-1])
    zeros = np.zeros_like(case.work.make_inputs()["q"])
    monkeypatch.setattr(sparse, "peers", lambda *_: {"Lazy": Peer(lambda: zeros)})
    with pytest.raises(WrongResultError, match="Lazy"):
        race.race(case, ONCE)
    monkeypatch.setattr(pk, "sparse_attention", lambda **_: zeros + np.nan)
    with pytest.raises(WrongResultError, match="portakern"):
        race.race(case, ONCE)


@pytest.mark.parametrize("name", duels.BY_NAME)
def test_a_wrong_workload_is_never_timed(name, monkeypatch):
    work = duels.BY_NAME[name].work
    operation = work.operation.removesuffix("_backward")
    right, factor = getattr(pk, operation), 1.03 if work.is_half else 1.01

    def wrong(*arrays, **options):
        out = right(*arrays, **options)
        return (out[0] * factor, out[1]) if type(out) is tuple else out * factor

    monkeypatch.setattr(pk, operation, wrong)
    with pytest.raises(WrongResultError, match="portakern"):
        workloads.measure(duels.BY_NAME[name], ONCE)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("pair bias and mask", "mask"),
        ("pair bias and mask", "bias"),
        ("dropout 0.1, its cost", "dropout"),
        ("causal ALiBi", "alibi_slopes"),
        ("causal documents", "key_range"),
        ("packed decode", "key_range"),
        ("packed prompt and steps", "key_range"),
    ],
)
def test_a_workload_that_ignores_its_option_is_never_timed(name, option, monkeypatch):
    right = pk.attention

    def careless(*arrays, **options):
        return right(*arrays, **{x: options[x] for x in options.keys() - {option}})

    monkeypatch.setattr(pk, "attention", careless)
    with pytest.raises(WrongResultError, match="portakern"):
        workloads.measure(duels.BY_NAME[name], ONCE)


@pytest.mark.parametrize("name", cache_memory.CASES)
def test_a_pool_holds_a_gigabyte_and_a_step_reaches_all_of_it(name, monkeypatch):
    work, stored = cache_memory.CASES[name]
    monkeypatch.setattr(pk, work.operation, lambda **arguments: arguments)
    given = cache_memory._step(replace(work, batch=1), "numba", stored)[0]()
    pools = [given[x] for x in given.keys() & {"k", "v"}]
    assert {pool.dtype.name for pool in pools} == {stored}
    assert sum(pool.nbytes for pool in pools) * work.batch == 2**30
    assert sorted(given["block_table"].flat) == list(range(len(pools[0])))


def test_a_step_on_the_globe_is_the_same_in_numpy_and_through_autograd():
    results = []
    for name in grid_memory.STEPS:
        step, inputs = grid_memory.prepare(grid_memory.on_grid(8, 16), "numba", name)
        results.append(np.stack(to_numpy(step())))
    np.testing.assert_allclose(*results, atol=1e-5)
    assert inputs[-1][0, :7].tolist() == [13, 14, 15, 0, 1, 2, 3]
    assert inputs[-1][0, 3::7].tolist() == list(range(0, 7 * 16, 16))


def test_shuffled_points_are_the_same_graph_and_no_longer_near():
    near = neighbors.nearby(2000, 4)
    far, rows = neighbors.shuffled(near), np.arange(2000)[:, None]
    assert abs(near - rows).max() == 500 < abs(far - rows).mean()
    assert np.diff(np.sort(near)).all()

    def paths_of_two_steps(indices):
        return sorted(np.bincount(indices[indices].ravel(), minlength=2000))

    assert paths_of_two_steps(near) == paths_of_two_steps(far)


@pytest.mark.parametrize("duel", growing_cache.DUELS, ids=lambda duel: duel.name)
def test_a_growing_cache_never_repeats_a_call(duel, monkeypatch):
    calls = []

    def note(q, k, v, scale, **_):
        calls.append((k.shape[2], k.strides, k.flags.c_contiguous, scale))

    sides = duel.build(duel.work, "numba")
    monkeypatch.setattr(pk, "attention", note)
    for _ in range(20):
        sides.ours.turn(0)
    assert len(set(calls)) == len(calls) > 2000
    lengths, strides, contiguous, _ = zip(*calls[:128], strict=True)
    assert lengths == tuple(range(64, 192))
    fresh_arrays = "contiguous" in duel.name
    assert (len(set(strides)), all(contiguous)) == (
        128 if fresh_arrays else 1,
        fresh_arrays,
    )

    calls.clear()
    (yardstick,) = sides.yardsticks.values()
    yardstick.turn(0)
    assert calls[1::2] == calls[2::2]
    assert tuple(call[0] for call in calls[1::2]) == tuple(range(65, 193))


@pytest.mark.parametrize(
    ("name", "speedup", "share", "verdict"),
    [
        ("decode", 1.9, 0.91, "2x or 90% of a read  "),
        ("decode", 2.1, 0.5, "2x or 90% of a read  "),
        ("decode", 1.9, 0.89, "2x or 90% of a read, missed"),
        ("RoPE, interleaved bfloat16", 5.1, 0.71, "5x and 70% of a copy  "),
        ("RoPE, interleaved bfloat16", 5.1, 0.69, "5x and 70% of a copy, missed"),
        ("RoPE, interleaved bfloat16", 4.9, 0.9, "5x and 70% of a copy, missed"),
    ],
)
def test_a_target_may_count_the_share_of_the_limit(name, speedup, share, verdict):
    (case,) = (case for case in targets.CASES if case.name == name)
    row = race.race(small(case), ONCE) | {"speedup": speedup, "share": share}
    assert verdict in terminal_line("targets", row)


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """A stand-in for an earlier release, whose own benchmarks must not be used."""
    for name in ("portakern", "backends"):
        shutil.copytree(fresh.ROOT / name, tmp_path / name)
    (tmp_path / "benches").mkdir()
    (tmp_path / "benches" / "__init__.py").write_text("raise ImportError")
    monkeypatch.setattr(release, "QUICK", ONCE.effort)
    monkeypatch.setattr(targets, "CASES", [small(case) for case in targets.CASES])
    return tmp_path


def alter(folder, code):
    with (folder / "portakern" / "__init__.py").open("a") as file:
        file.write(code)


NOTING_THE_CACHE = """
def qk_norm_rope(*arrays, _rope=qk_norm_rope, **options):
    import os, pathlib
    files = os.listdir(os.environ["PORTAKERN_CACHE_DIR"])
    pathlib.Path(__file__).with_name("seen").write_text(str(files))
    return _rope(*arrays, **options)
"""
WITHOUT_SOME_CALLS = """
del sparse_attention
def attention(*arrays, _attention=attention, **options):
    if "alibi_slopes" in options:
        raise TypeError("unexpected keyword")
    return _attention(*arrays, **options)
"""


def test_every_case_is_timed_beside_another_release(copy, capsys):
    alter(copy, WITHOUT_SOME_CALLS)
    refused = ("sparse", "causal ALiBi", *(duel.name for duel in duels.PATTERNS))
    release.main([str(copy), "--quick"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == [f"now: {fresh.ROOT}", f"then: {copy}"]
    names = [*(case.name for case in targets.CASES), *duels.BY_NAME]
    for name, line in zip(names, lines[3:], strict=True):
        assert line.startswith(name)
        assert ("refused then" if name.startswith(refused) else "x ±") in line


def test_first_calls_are_timed_in_each_release_with_an_empty_cache(copy, capsys):
    alter(copy, NOTING_THE_CACHE)
    release.main([str(copy), "--startup", "--quick", "--backend=portable", "qk_norm"])
    assert "x ±" in capsys.readouterr().out.splitlines()[3]
    assert (copy / "portakern" / "seen").read_text() == "[]"


def test_a_worker_imports_none_of_a_back_end(python):
    """An earlier release has other modules there."""
    script = "import sys, benches.harness.worker; print(*sys.modules)"
    assert [
        name for name in python(script).split() if name.startswith("portakern_")
    ] == []


def test_a_release_with_wrong_results_is_never_timed(copy):
    alter(copy, "rope = lambda x, **_: x")
    with pytest.raises(WrongResultError, match="then"):
        release.main([str(copy), "RoPE"])


def test_a_worker_must_have_imported_its_own_release(copy):
    shutil.rmtree(copy / "portakern")
    (copy / "portakern").symlink_to(fresh.ROOT / "portakern")
    with pytest.raises(SystemExit, match="instead of"):
        release.main([str(copy), "tiny"])


def test_a_release_may_be_a_commit(tmp_path):
    release.unpack("HEAD", tmp_path)
    name = "portakern/__init__.py"
    committed = subprocess.check_output(["git", "show", f"HEAD:{name}"], cwd=fresh.ROOT)
    assert (tmp_path / name).read_bytes() == committed
    assert (tmp_path / "backends" / "portakern_numba").is_dir()
    with pytest.raises(SystemExit, match="neither a folder nor a commit"):
        release.main(["no-such-commit"])
    with pytest.raises(SystemExit, match="no case"):
        release.main(["HEAD", "no such case"])


def test_contestants_take_turns():
    order = []
    calls = {name: lambda name=name: order.append(name) for name in "ab"}
    timing.take_turns(calls, timing.Effort(rounds=3, turn_seconds=0))
    assert order == list("ababab")


def test_a_timing_is_the_median_and_the_interquartile_range():
    assert timing.Timing.of([100, 1, 4, 3, 5]) == (4, 0.5)


def test_only_visible_pairs_count_as_work():
    work = replace(sweep.CENTRES["encoder"], q_heads=1, q_len=4, kv_len=6)
    assert work.pairs == 24
    assert replace(work, causal=True).pairs == 3 + 4 + 5 + 6
    assert replace(work, window=3).pairs == 3 + 4 + 4 + 4


def test_a_filter_that_matches_nothing_is_an_error():
    with pytest.raises(SystemExit, match="no case"):
        harness.main(["no such case"])
