"""Write a call record as the flat lists that an operator takes, and read it back.

Programs saved by ``torch.export`` hold these, so every format must stay readable. The
*spelling* gives the format, the record and each field that is set, in the order of the
lists: ``format=2 RopeCall q=tensor cos=tensor sin=tensor offset=int inverse=True``.
"""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

import torch

from portakern._contract.calls import Call
from portakern._contract.fields import FIELDS, build, options_set
from portakern._libraries.torch.format1 import translate

FORMAT = 2
_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in FIELDS}


def encode(call: Call) -> tuple[list[Any], list[int], list[float], str]:
    lists: dict[str, list[Any]] = {"tensor": [], "int": [], "float": [], "True": []}
    words = [f"format={FORMAT}", type(call).__name__]
    for name, value in options_set(call).items():
        if isinstance(value, (torch.Tensor, bool)):
            word = "True" if isinstance(value, bool) else "tensor"
        else:
            word = "float" if isinstance(value, (float, torch.SymFloat)) else "int"
        lists[word].append(value)
        words.append(f"{name}={word}")
    return lists["tensor"], lists["int"], lists["float"], " ".join(words)


def decode(tensors: Iterable[Any], ints: Any, floats: Any, spelling: str) -> Call:
    lists = {"tensor": iter(tensors), "int": iter(ints), "float": iter(floats)}
    lists |= {str(x): repeat(x) for x in (None, True, False)}
    first, *words = spelling.split()
    if not first.startswith("format="):
        record, values = translate(iter([first, *words]), lists)
    elif first != f"format={FORMAT}":
        raise _too_new(f"{first.replace('=', ' ')}, and this one reads up to {FORMAT}")
    else:
        record, pairs = words[0], [word.split("=") for word in words[1:]]
        if record not in _RECORDS:
            raise _too_new(f"the operation {record}")
        if unknown := [n for n, _ in pairs if n not in FIELDS[_RECORDS[record]]]:
            raise _too_new(f"the option {unknown[0]}")
        values = {name: next(lists[word]) for name, word in pairs}
    call: Call = build(_RECORDS[record], values)
    return call


def _too_new(what: str) -> ValueError:
    return ValueError(f"a later portakern saved this program: it uses {what}; upgrade")
