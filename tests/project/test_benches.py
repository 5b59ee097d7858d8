"""The benchmark harness runs, on small shapes. No test here judges a time."""

import json
from dataclasses import replace

import docutils.core
import numpy as np
import pytest

import portakern as pk
from benches import __main__ as harness
from benches.harness import race, timing
from benches.harness.checking import WrongResultError
from benches.harness.section import Settings
from benches.peers import sparse
from benches.peers.base import Peer
from benches.report import __main__ as report
from benches.sections import agreement, memory, scaling, sweep, targets

ONCE = Settings("numba", timing.Effort(rounds=1, turn_seconds=0), True, ())


def shrink(work):
    return replace(
        work,
        batch=min(work.batch, 2),
        q_len=min(work.q_len, 40),
        kv_len=40 if work.q_len == work.kv_len else 70,
        dim=16,
        top_k=min(work.top_k, 8),
        window=work.window and 7,
    )


def small(case):
    return case._replace(work=shrink(case.work))


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(timing, "_LONGEST_PAUSE", 0)


def test_every_kind_of_sweep_point_agrees_with_its_peers():
    points = sweep.points()
    assert len({point.name for point in points}) == len(points)
    kinds = ("mask", "softcap", "bshd", "float16", "float64", "q_len=3", "threads")
    for point in points:
        if any(kind in point.name for kind in kinds):
            assert race.race(small(point), ONCE)["peers"]


def test_a_run_becomes_tables_and_charts(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(harness, "QUICK", ONCE.effort)
    monkeypatch.setattr(targets, "CASES", [small(case) for case in targets.CASES])
    monkeypatch.setattr(sweep, "points", lambda: targets.CASES[:3])
    monkeypatch.setattr(scaling, "SERIES", {"dense": shrink(scaling.SERIES["dense"])})
    monkeypatch.setattr(agreement, "LARGE_INDEXER", shrink(memory.LARGE_INDEXER))
    monkeypatch.setattr(memory, "CASES", {"small": (scaling.SERIES["dense"], 64e6)})
    path = tmp_path / "cpu.json"
    sections = ["targets", "sweep", "scaling", "agreement", "memory"]
    harness.main(["--quick", f"--json={path}", *(f"-s{name}" for name in sections)])
    harness.main(["import", "-sstartup", f"--json={path}"])
    assert "tiny decode" in capsys.readouterr().out

    results = json.loads(path.read_text())
    assert len(results["targets"]) == len(targets.CASES)
    assert results["startup"][0]["loaded"] == []
    assert results["agreement"][0]["same_keys"] == 1
    report.main([str(path)])
    assert "<svg" in (tmp_path / "speedups.svg").read_text()
    for name in ("machine", "targets", "startup", "sweep", "sweep_slowest"):
        text = (tmp_path / f"{name}.txt").read_text(encoding="utf-8")
        tree = docutils.core.publish_doctree(text, settings_overrides={"halt_level": 2})
        assert tree.children


def test_a_wrong_result_is_never_timed(monkeypatch):
    case = small(targets.CASES[-1])
    zeros = np.zeros_like(case.work.make_inputs()["q"])
    monkeypatch.setattr(sparse, "peers", lambda *_: {"Lazy": Peer(lambda: zeros)})
    with pytest.raises(WrongResultError, match="Lazy"):
        race.race(case, ONCE)
    monkeypatch.setattr(pk, "sparse_attention", lambda **_: zeros + np.nan)
    with pytest.raises(WrongResultError, match="portakern"):
        race.race(case, ONCE)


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
