"""See which back end gets which call."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from portakern._dispatch import OPERATIONS, load


@contextmanager
def without_shortcuts():
    """Send repeated calls the long way too, where they can be seen."""
    with (
        mock.patch("portakern._ops.attention.find_slot", return_value=None),
        mock.patch("portakern._ops.rope.find_slot", return_value=None),
        mock.patch("portakern._ops.rope.find_norm_slot", return_value=None),
    ):
        yield


@contextmanager
def spy_on(backend):
    """Give a list that collects the call records a back end receives."""
    module, calls = load(backend), []

    def recording(function):
        def record(call):
            calls.append(call)
            return function(call)

        return record

    with ExitStack() as stack:
        stack.enter_context(without_shortcuts())
        for name in OPERATIONS.values():
            spy = recording(getattr(module, name))
            stack.enter_context(mock.patch.object(module, name, spy))
        yield calls
