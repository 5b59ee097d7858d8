"""Programs that earlier releases saved with ``torch.export`` still give their results.

The files stand for users' own. Never write them again to get a pass.
"""

import re
import socket
import zipfile
from pathlib import Path

import pytest
import torch

import portakern as pk
from portakern._libraries.torch.encoding import FORMAT
from tests.libraries.torch.saved import replay
from tests.support.differentiable import may_replay
from tests.support.spies import spy_on

SAVED = Path(__file__).parent / "saved"
FORMATS = ["format1", "format2"]
# The calls that one run makes to the Numba back end, and to the portable one.
CALLS = {
    "rope": (6, 0),
    "qk_norm_rope": (2, 0),
    "key_ranges": (9, 0),
    "scoring": (5, 1),  # A call without keys needs no kernel.
    "dtypes": (5, 0),
    "attention_backward": (4, 0),
    "merge_attention": (2, 0),
    "lightning_indexer": (4, 0),
    "sparse_attention": (2, 0),
    "named_backends": (1, 1),
    "dynamic_lengths": (5, 0),
}
PROGRAMS = [SAVED / folder / f"{name}.pt2" for folder in FORMATS for name in CALLS]
FILES = [*PROGRAMS, *(path.with_suffix(".pt") for path in PROGRAMS)]

# A source file, an absolute path, a URL or the local host
TRACE_OF_A_MACHINE = re.compile(
    rb"\.py\b|site-packages|(?<![\w.)/])/[a-z]\w+/\w|\b[A-Z]:\\\\?\w\w|://|localhost"
)


def label(path):
    return path.relative_to(SAVED).as_posix()


@pytest.fixture(scope="module", params=PROGRAMS, ids=label)
def saved(request):
    pk.attention(*torch.ones(3, 1, 1))  # The first call registers the operator.
    return request.param.stem, *replay.load(request.param)


def test_the_files_are_exactly_those_expected():
    assert FORMATS[-1] == f"format{FORMAT}"
    assert sorted(SAVED.glob("format*/*")) == sorted(FILES)


def test_results(saved):
    name, program, runs = saved
    with spy_on("numba") as native, spy_on("portable") as portable:
        replay.check_results(program, runs)
    assert runs
    assert [len(native), len(portable)] == [n * len(runs) for n in CALLS[name]]


@may_replay
def test_gradients(saved):
    name, program, runs = saved
    with spy_on("numba") as native:
        replay.check_gradients(
            program, runs, "bfloat16" if name == "dtypes" else "float32"
        )
    assert native


def test_in_a_fresh_process(python):
    printed = python(f"""
        import warnings
        from pathlib import Path
        import torch
        import portakern as pk
        from tests.libraries.torch.saved import replay

        warnings.simplefilter("error", pk.FallbackWarning)
        pk.rope(torch.ones(1, 2), torch.ones(1, 1), torch.ones(1, 1))
        for path in map(Path, {list(map(str, PROGRAMS))}):
            replay.check_results(*replay.load(path))
            print(path.stem)
    """)
    assert printed.split() == [path.stem for path in PROGRAMS]


@pytest.mark.parametrize("path", FILES, ids=label)
def test_a_file_tells_nothing_of_the_machine_that_wrote_it(path):
    # A short or common name, such as "test", could be there by chance.
    host = socket.gethostname().encode()
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            held = b"%s\n%s" % (name.encode(), archive.read(name))
            assert not TRACE_OF_A_MACHINE.findall(held), name
            assert len(host) < 10 or host not in held, name


@pytest.mark.parametrize(
    "text",
    [rb"File \"/home/a/model", b"in model.py, line 3", rb"C:\\Users", b"https://host"],
)
def test_such_traces_would_be_seen(text):
    assert TRACE_OF_A_MACHINE.search(text)
