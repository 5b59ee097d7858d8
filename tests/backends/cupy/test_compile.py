"""What NVRTC makes of the kernels that real calls ask for on real GPUs."""

import ctypes
import re
from functools import cache
from importlib.resources import files

import ml_dtypes
import numpy as np
import pytest

import portakern as pk
from portakern._contract import lse
from portakern._contract.key_range import FAR, Band
from portakern_cupy import jobs
from portakern_cupy.launch import (
    indexer,
    listings,
    lists,
    mask_cells,
    packing,
    rope,
    tiling,
)
from portakern_cupy.runtime import source
from tests.backends.cupy import main_loop, toolkit
from tests.backends.cupy.emulator import GPUS, emulate

BFLOAT16 = ml_dtypes.bfloat16
TENSOR_CORES = {"HMMA", "LDSM", "LDGSTS"}  # their product, and what feeds it
CSRC = files("portakern_cupy") / "kernels"


def prefill(new, dim, dtype, kv_len=2048, **options):
    q, k = new((2, 16, 2048, dim), dtype), new((2, 4, kv_len, dim), dtype)
    return q, k, pk.attention(q, k, k, return_lse=True, backend="cupy", **options)


def training(new, dim, dtype, kv_len=4096, **options):
    q, k, (out, lse) = prefill(new, dim, dtype, kv_len, **options)
    pk.attention_backward(out, q, k, k, out, lse, backend="cupy", **options)


def masked_training(new, dim, dtype):
    """With so few keys that a group's heads are split."""
    mask, stops = new((2048, 128), bool), new((2, 2048), np.int32)
    training(new, dim, dtype, kv_len=128, mask=mask, key_range=(0, stops))


def learnt_bias(new, dim, dtype):
    """Its kernels hold the code for masks, ALiBi and dropout too."""
    bias, stops = new((2048, 128), dtype), new((2, 2048), np.int32)
    options = {"bias": bias, "mask": bias, "key_range": (0, stops)}
    q, k, (out, lse) = prefill(new, dim, dtype, 128, **options)
    pk.attention_backward(
        out, q, k, k, out, lse, return_dbias=True, backend="cupy", **options
    )


def decode(new, dim, dtype):
    q, k = new((1, 32, 1, dim), dtype), new((1, 8, 8192, dim), dtype)
    pk.attention(q, k, k, backend="cupy")


def selection(new, dim, dtype):
    q, k = new((1, 16, 256, dim), dtype), new((1, 1, 8192, dim), dtype)
    indices = pk.lightning_indexer(q, k, q[..., 0], 2048, backend="cupy")
    pk.sparse_attention(q, k, k, indices, backend="cupy")


def sparse_training(new, dim, dtype, indices, group=1, **options):
    q, k = new((2, 4 * group, 2048, dim), dtype), new((2, 4, 2048, dim), dtype)
    inputs, options["backend"] = (q, k, k, new(indices, np.int32)), "cupy"
    saved = pk.sparse_attention(*inputs, return_lse=True, **options)
    options["return_dbias"] = "bias" in options
    pk.sparse_attention_backward(q, *inputs, *saved, **options)


def neighbors(new, dim, dtype):
    """One kernel for each pass serves every head size, and all dtypes but float64."""
    sparse_training(new, dim, dtype, (2048, 49), bias=new((4, 1, 49), dtype))


def blocks(new, dim, dtype):
    sparse_training(new, dim, dtype, (16, 4), block_size=(128, 128), causal=True)


def biased_groups(new, dim, dtype):
    sparse_training(new, dim, dtype, (2048, 64), 16, bias=new((64,), dtype))


def serving(new, dim, dtype, stored=None, q_len=2048):
    """Packed requests on pages. One kernel decodes both types of 8 bits."""
    q, k = new((32, q_len, dim), dtype), new((512, 8, 16, dim), stored or dtype)
    keys = {"block_table": new((512,), np.int32), "k_scale": stored and 1.0}
    keys["key_range"] = new((q_len,), np.int32), None
    pk.attention(q, k, k, v_scale=keys["k_scale"], backend="cupy", **keys)
    return q, k, keys


def packed_prompts(new, dim, dtype):
    prefill(new, dim, dtype, key_range=(new((2, 2048), np.int32), None))


def float8_steps(new, dim, dtype):
    q, k, keys = serving(new, dim, dtype, ml_dtypes.float8_e4m3fn, q_len=2)
    pk.lightning_indexer(q, k, q[..., 0], 64, backend="cupy", **keys)


def rotation(new, dim, dtype):
    x, table = new((1, 8, 64, dim), dtype), new((64, dim // 2), np.float32)
    weight = new((dim,), dtype)
    pk.qk_norm_rope(x, x, weight, weight, table, table, backend="cupy")
    pk.rope(x[..., ::-1], table, table, backend="cupy")
    k, across = new(x.shape, np.float32), new((8 * dim,), dtype)
    pk.qk_norm_rope(
        x, k, across, weight, table, table, interleaved=True, backend="cupy"
    )


# Each instance takes a second or two, so the two half types share the shapes.
COMMON = [
    *((use, 128, BFLOAT16) for use in (training, decode, selection, rotation)),
    *((use, 64, np.float16) for use in (training, decode, selection)),
    (masked_training, 128, np.float16),
    (neighbors, 64, np.float16),
]
CASES = [
    *((gpu, *case) for gpu in ("H100", "A100") for case in COMMON),
    ("H100", float8_steps, 128, np.float16),
    ("A100", serving, 128, BFLOAT16),
    ("H100", packed_prompts, 128, BFLOAT16),
    ("T4", float8_steps, 32, BFLOAT16),
    ("H100", blocks, 64, np.float16),
    ("A100", biased_groups, 64, np.float16),
    ("H100", learnt_bias, 128, BFLOAT16),
    ("A100", learnt_bias, 64, np.float16),
    ("H100", training, 128, np.float32),
    ("A100", training, 64, np.float32),
    ("H100", prefill, 64, np.float32),
    ("H100", prefill, 1024, BFLOAT16),
    ("L4", prefill, 256, np.float16),
    *(("T4", use, 64, BFLOAT16) for use in (learnt_bias, selection, rotation)),
    *(("T4", use, 32, BFLOAT16) for use in (neighbors, blocks)),
    ("T4", decode, 128, np.float64),
]


def launches_of(gpu, use, dim, dtype):
    with emulate(gpu, processors=None) as machine:
        machine.dry = True
        use(machine.untouched, dim, dtype)
    assert machine.launches
    return machine.launches


compile_once = cache(toolkit.compile_cubin)


def check_main_loops(dim, dtype):
    """Integer and move instructions are under 12% of a step."""
    launches = main_loop.plain_launches(dim, dtype)
    assert len(launches) == 3
    for launch in launches:
        code = compile_once(launch.source, launch.name, 90).instructions()
        path = main_loop.interior_step(code, main_loop.work_of_a_step(launch.name))
        counts = main_loop.integer_and_move(path)
        assert counts.total() < 0.12 * len(path), (launch.name, len(path), counts)


@pytest.mark.parametrize(
    ("gpu", "use", "dim", "dtype"), CASES, ids=lambda x: getattr(x, "__name__", None)
)
def test_cubins(gpu, use, dim, dtype):
    capability = GPUS[gpu].capability
    for launch in launches_of(gpu, use, dim, dtype):
        cubin = compile_once(launch.source, launch.name, capability)
        assert "warning" not in cubin.log, cubin.log
        assert cubin.parameter_sizes() == [launch.argument_bytes], launch.name
        assert cubin.count("registers") * launch.threads <= 65536, launch.name
        if dim in (64, 128):
            assert cubin.count("bytes spill stores") == 0, launch.name
            assert cubin.count("bytes stack frame") == 0, launch.name
        if (
            "Tiling" in launch.name
            and capability >= 80
            and np.dtype(dtype).itemsize == 2
        ):
            assert cubin.opcodes(TENSOR_CORES) == TENSOR_CORES, launch.name
    # A test of its own might run in another process, and compile these again.
    if (gpu, use) == ("H100", training) and (dim, dtype) in main_loop.HEADS:
        check_main_loops(dim, dtype)


def test_dk_and_dv_do_not_spill_at_heads_of_96():
    """They would at the largest step, though their sums alone leave room for it."""
    launch = main_loop.plain_launches(96, BFLOAT16)[2]
    assert launch.name.startswith("attention_dkdv")
    assert compile_once(launch.source, launch.name, 90).count("bytes spill stores") == 0


@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_opcodes_known_from_one_kernel_are_not_seen_in_another(gpu):
    attend, merge = (
        compile_once(launch.source, launch.name, GPUS[gpu].capability)
        for launch in launches_of(gpu, decode, 128, BFLOAT16)
    )
    assert attend.opcodes(TENSOR_CORES) == TENSOR_CORES
    assert merge.opcodes(TENSOR_CORES | {"EXIT"}) == {"EXIT"}


@pytest.mark.parametrize("gpu", ["H100", "A100", "T4"])
def test_the_cases_reach_every_kernel(gpu):
    pattern = r"__global__ void(?: __launch_bounds__\(.*?\))?\s+(\w+)\("
    texts = [path.read_text() for path in CSRC.iterdir() if path.name.endswith(".cu")]
    defined = {name for text in texts for name in re.findall(pattern, text)}
    reached = {
        launch.name.partition("<")[0]
        for case in CASES
        if case[0] == gpu
        for launch in launches_of(*case)
    }
    assert reached == defined


@pytest.mark.parametrize(
    ("pattern", "only_file"), [(r"\basm\b", "ptx.cuh"), (r"\batomic[A-Z]", "top_k.cu")]
)
def test_ptx_and_atomics_stay_in_one_file(pattern, only_file):
    holders = [x.name for x in CSRC.iterdir() if re.search(pattern, x.read_text())]
    assert holders == [only_file]


C_TYPES = {
    ctypes.c_void_p: "char*",
    ctypes.c_int32: "int",
    ctypes.c_int64: "int64",
    ctypes.c_double: "double",
}


def claims_of_the_host():
    for name, struct in vars(jobs).items():
        if not (isinstance(struct, type) and hasattr(struct, "_fields_")):
            continue
        for field, kind in struct._fields_:
            c_type = C_TYPES.get(kind, kind.__name__)
            yield f"kSame<decltype({name}::{field}), {c_type}>"
            offset = getattr(struct, field).offset  # NVRTC has no constant offsetof.
            yield f"__INTADDR__(&(({name}*)0)->{field}) == {offset}"
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
    for dtype, code in jobs.DTYPE_CODES.items():
        yield f"k{dtype.partition('_')[0].capitalize()} == {code}"
    yield f"kRunColumns == {tiling.INDEXER_RUN_COLUMNS}"
    yield f"kCoarse == {lse.COARSE}"
    for dtype, agreement in lse.AGREEMENT.items():
        yield f"kAgreement<{dtype}> == {agreement.hex()}"
    yield f"kFar == {FAR}"
    yield f"kRoundKeys == {indexer._ROUND_KEYS}"
    yield f"sizeof(TilePlan) == {4 * packing._HEADER}"
    yield f"kBatchHeads == {rope._BATCH_HEADS}"
    yield f"kCell == {mask_cells.CELL}"
    yield f"kTeamColumns == {lists.TEAM_COLUMNS}"
    yield f"kSortSegment == {listings.SORT_SEGMENT}"
    yield f"kMostBins == {listings.MOST_BINS}"


def test_a_key_range_ends_with_the_fields_of_a_band():
    assert tuple(name for name, _ in jobs.KeyRange._fields_[3:]) == Band._fields


def test_structs_and_constants_match_the_host():
    seen = set()
    names = sorted(x.name for x in CSRC.iterdir() if x.name.endswith(".cu"))
    lines = [line for name in names for line in source._expand(name, seen)]
    claims = [f"static_assert({claim});" for claim in claims_of_the_host()]
    assert len(claims) > 200
    assert toolkit.compile_cubin(
        "\n".join(lines + claims), "find_query_spans", 90
    ).binary
    wrong = "static_assert(__INTADDR__(&((Tensor*)0)->vectors) == 40);"
    with pytest.raises(Exception, match="static assertion failed"):
        toolkit.compile_cubin("\n".join([*lines, wrong]), "find_query_spans", 90)
