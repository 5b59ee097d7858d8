"""Read a CUDA file together with the project's headers that it includes."""

import re
from functools import cache
from importlib.resources import files

_INCLUDE = re.compile(r'#include "(.+)"')


@cache
def read_source(name: str) -> str:
    """Return one self-contained text.

    CuPy's disk cache hashes the source but not included files, so headers found
    through ``-I`` would leave stale kernels behind after an upgrade.
    """
    return "\n".join(_expand(name, set())) + "\n"


def _expand(name: str, seen: set[str]) -> list[str]:
    if name in seen:
        return []
    seen.add(name)
    text = files("portakern_cupy").joinpath("kernels", name).read_text(encoding="utf-8")
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(text.splitlines(), start=1):
        if include := _INCLUDE.fullmatch(line):
            lines += [*_expand(include[1], seen), f'#line {number + 1} "{name}"']
        else:
            lines.append("" if line == "#pragma once" else line)
    return lines
