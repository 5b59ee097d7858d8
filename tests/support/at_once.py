"""A pytest plugin for the hardware run: deal out tests, and report failures at once."""

import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", help="I/N runs the I-th of N shares")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Neighbours need the same kernels, so they stay together."""
    share, shares = map(int, config.getoption("share").split("/"))
    items[:] = items[len(items) * share // shares : len(items) * (share + 1) // shares]


def pytest_runtest_logreport(report):
    if (
        report.failed
    ):  # Pytest would keep it to the end, which a time-out never reaches.
        os.write(1, f"\n{report.nodeid}\n{report.longreprtext}\n".encode())
