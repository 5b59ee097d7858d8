"""The default thread count under CPU quotas, which are files that the tests write."""

import os

import pytest

import portakern as pk
from portakern import _threads


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Give a function that sets up the control groups of a machine of 64 CPUs."""
    monkeypatch.setattr(_threads, "_count", None)
    monkeypatch.setattr(_threads, "_most_followed", None)
    monkeypatch.setattr(_threads, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name in _threads._VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def set_up(groups, mounts, files):
        lines = ["22 1 8:1 / / rw - ext4 /dev/root rw"] + [
            f"30 22 0:26 {root} {tmp_path}/{folder} rw shared:4 - {kind} none {options}"
            for root, folder, kind, options in mounts
        ]
        files = {"cgroup": groups, "mountinfo": "\n".join(lines), **files}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(os.fsencode(f"{text}\n"))

    return set_up


def version_1(machine, quotas, group="/", root="/"):
    files = {}
    for folder, (quota, period) in quotas.items():
        files[f"cpu,cpuacct/{folder}/cpu.cfs_quota_us"] = quota or -1
        files[f"cpu,cpuacct/{folder}/cpu.cfs_period_us"] = period
    mounts = [
        ("/", "cpuset", "cgroup", "rw,cpuset"),
        (root, "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
        ("/", "unified", "cgroup2", "rw"),
    ]
    machine(f"4:cpu,cpuacct:{group}\n3:cpuset:/other\n0::/", mounts, files)


def version_2(machine, quotas, group="/", root="/"):
    files = {f"fs/{x}/cpu.max": f"{q or 'max'} {p}" for x, (q, p) in quotas.items()}
    machine(f"0::{group}", [(root, "fs", "cgroup2", "rw")], files)


def cpus(count):
    return count and count * 100_000, 100_000


either_version = pytest.mark.parametrize("version", [version_1, version_2])


@either_version
@pytest.mark.parametrize(
    ("quota", "period", "expected"),
    [
        (200_000, 100_000, 2),
        (200_000, 50_000, 4),
        (150_000, 100_000, 2),
        (1_000, 100_000, 1),
        (10_000_000, 100_000, 64),
        (None, 100_000, 64),
    ],
)
def test_a_quota_caps_the_default(machine, version, quota, period, expected):
    version(machine, {".": (quota, period)})
    assert pk.get_num_threads() == expected


@either_version
@pytest.mark.parametrize("counts", [(3, 5, 7), (7, 3, None), (None, 5, 3)], ids=str)
def test_the_least_quota_of_nested_groups_counts(machine, version, counts):
    quotas = dict(zip((".", "pod", "pod/a:b"), map(cpus, counts), strict=True))
    version(machine, quotas | {"other": cpus(1), "pod/a:b/c": cpus(1)}, "/pod/a:b")
    assert pk.get_num_threads() == 3


@either_version
@pytest.mark.parametrize(
    ("group", "root", "expected"),
    [
        ("/docker/a", "/docker/a", 4),
        ("/docker/a/job", "/docker/a", 2),
        ("/a b\\x2d\udcff/job", "/a\\040b\\134x2d\udcff", 2),
        ("/docker/b", "/docker/a", 64),
        ("/../job", "/", 64),
    ],
    ids=["own", "inner", "escaped", "another's", "outside"],
)
def test_a_mount_of_one_group(machine, version, group, root, expected):
    version(machine, {".": cpus(4), "job": cpus(2)}, group, root)
    assert pk.get_num_threads() == expected


@pytest.mark.parametrize("text", ["", "200000", "many 100000", "200000 0"])
def test_a_quota_that_cannot_be_read_is_skipped(machine, text):
    files = {"fs/a/cpu.max": text, "fs/cpu.max": "500000 100000"}
    machine("0::/a", [("/", "fs", "cgroup2", "rw")], files)
    assert pk.get_num_threads() == 5


def test_without_control_groups_the_affinity_counts(machine):
    assert pk.get_num_threads() == 64


@pytest.mark.parametrize("name", _threads._VARIABLES)
def test_a_variable_overrides_a_quota(machine, monkeypatch, name):
    version_2(machine, {".": cpus(2)})
    monkeypatch.setenv(name, "9")
    assert pk.get_num_threads() == 9


def test_our_setting_overrides_a_quota(machine):
    version_2(machine, {".": cpus(2)})
    assert pk.get_num_threads() == 2
    pk.set_num_threads(9)
    assert pk.get_num_threads() == 9


@pytest.mark.parametrize(
    ("variables", "theirs", "expected"),
    [
        ({}, 1, 1),
        ({}, 64, 4),
        ({"OMP": "1"}, 3, 3),
        ({"OMP": "6"}, 6, 6),
        ({"NUMBA": "2"}, 3, 2),
        ({"NUMBA": "2"}, 1, 1),
        ({"PORTAKERN": "7"}, 1, 7),
    ],
    ids=str,
)
def test_a_librarys_count_under_a_quota(
    machine, monkeypatch, variables, theirs, expected
):
    version_2(machine, {".": cpus(4)})
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_NUM_THREADS", value)
    monkeypatch.setattr(_threads.calling_library, "count", lambda: theirs)
    assert pk.get_num_threads() == expected
    with _threads.thread_limit(1):
        assert pk.get_num_threads() == 1
