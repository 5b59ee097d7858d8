"""Tables and configs past the limits get a short refusal that names the cause."""

import functools
import json
import random
import sys
import tracemalloc
import warnings

import dask.array as da
import numpy as np
import pytest

import portakern as pk

HEAD = {"head_dim": 64, "max_position_embeddings": 512}
LONG = [1.0] * 100_000
DEEP = functools.reduce(lambda inner, _: {"text_config": inner}, range(100_000), HEAD)


def assert_refused(message, build, *arguments, **options):
    with pytest.raises(ValueError, match=message) as caught:
        build(*arguments, **options)
    assert len(str(caught.value).rpartition("config.json")[2]) < 250


@pytest.mark.parametrize(
    "positions",
    [
        sys.maxsize,
        np.int64(sys.maxsize),
        2**29,
        10**5000,
        range(10**30),
        np.broadcast_to(0, 2**40),
        da.zeros(2**40, chunks=-1),
    ],
    ids=lambda positions: type(positions).__name__,
)
def test_too_many_positions(positions):
    message = r"positions must make tables of at most 2\*\*31"
    assert_refused(message, pk.rope_tables, positions, 64)
    assert_refused(message, pk.rope_tables_from_config, HEAD, positions)


def test_other_sizes_past_the_limits():
    assert_refused("at most 2", pk.rope_tables, sys.maxsize, 0)
    assert_refused("at most 2", pk.rope_tables, 2**16 + 1, 2**16)
    assert_refused("dim must be at most 65536", pk.rope_tables, 0, 2**16 + 2)
    assert_refused("dim must be at most 65536", pk.rope_tables, 0, 10**5000)
    assert_refused("sum of dims", pk.axial_rope_tables, np.ones((1, 2)), [2**16, 2])
    grid = np.broadcast_to(0, (2**40, 2))
    assert_refused("coords must make", pk.axial_rope_tables, grid, [2, 2])
    assert_refused("must be finite", pk.rope_tables, [1e300], 64, base=1e-300)
    assert pk.rope_tables(1, 2**16)[0].shape == (1, 2**15)


def test_large_tables_are_right_and_need_little_other_memory():
    tracemalloc.start()
    try:
        cos, sin = pk.rope_tables(100_001, 128)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.25 * (cos.nbytes + sin.nbytes)
    angles = np.arange(100_001) / 100
    np.testing.assert_allclose(
        [cos[:, 32], sin[:, 32]], [np.cos(angles), np.sin(angles)], 0, 1e-7
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"head_dim": 1e300}, "head_dim must be from 1 to 65536"),
        ({"head_dim": 10**400}, "head_dim must be finite"),
        ({"qk_rope_head_dim": 2**20}, "qk_rope_head_dim must be from"),
        ({"rotary_dim": 1e18}, "rotary_dim must be from"),
        (
            {"head_dim": None, "hidden_size": 1e300, "num_attention_heads": 2},
            "hidden_size / num",
        ),
        ({"model_type": "chatglm", "kv_channels": 1e9}, "kv_channels must be from"),
        (
            {"layer_types": 3, "per_layer_config": {"0": {}}},
            "layer_types must be a list",
        ),
        ({"layer_types": list(map(str, range(65)))}, "at most 64 layer types"),
        (
            {
                "rope_scaling": {
                    "type": "longrope",
                    "short_factor": LONG,
                    "long_factor": LONG,
                }
            },
            "short_factor must be a list of 32 numbers, got a list of 100000",
        ),
        (
            {
                "rope_scaling": {
                    "type": "longrope",
                    "short_factor": LONG[:32],
                    "long_factor": LONG,
                }
            },
            "long_factor must be a list of 32 numbers, got a list of 100000",
        ),
        (
            {"rope_scaling": {"type": "linear", "factor": LONG}},
            "factor must be a number",
        ),
        (
            {"rope_scaling": {"mrope_section": LONG}},
            "mrope_section must be a list of 3",
        ),
        ({"rope_scaling": LONG}, "rope_scaling must be a mapping"),
        ({"rope_scaling": {"type": "x" * 100_000}}, "type must be one of"),
        ({"rope_scaling": {"type": "linear", "factor": 1e-320}}, "too extreme"),
        (
            {
                "rope_scaling": {"type": "dynamic", "factor": 1e308},
                "max_position_embeddings": 1,
            },
            "too extreme|finite",
        ),
        (
            {"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 1e39}},
            "attention factor must be finite in float32",
        ),
        ({"model_type": LONG}, "model_type must be a string"),
    ],
)
def test_a_config_past_the_limits_is_named(tmp_path, values, message):
    assert_refused(f"config.*({message})", pk.rope_tables_from_config, HEAD | values, 4)
    (tmp_path / "config.json").write_text(json.dumps(HEAD | values))
    assert_refused(
        f"config.json: .*({message})", pk.rope_tables_from_config, tmp_path, 4
    )


def test_a_config_nested_too_deep(tmp_path):
    circle = dict(HEAD)
    circle["text_config"] = circle
    for config in (DEEP, HEAD | {"notes": [DEEP]}, circle):
        assert_refused(
            "config must be nested at most 32", pk.rope_tables_from_config, config, 4
        )
    for depth in (32, 100_000):
        nested = "[" * depth + "]" * depth
        (tmp_path / "config.json").write_text(f'{{"head_dim": 64, "notes": {nested}}}')
        assert_refused("config.json: .*nested", pk.rope_tables_from_config, tmp_path, 4)


def test_a_file_too_large_to_be_a_config(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    assert_refused("config.json: .*64 MiB", pk.rope_tables_from_config, tmp_path, 4)


def test_any_json_gives_finite_tables_or_a_short_refusal():
    keys = """
        rope_theta head_dim hidden_size num_attention_heads partial_rotary_factor factor
        rotary_dim layer_types per_layer_config rope_scaling rope_parameters text_config
        layer_rope_theta rope_scaling_layers rope_local_base_freq global_head_dim rotary
        rope_ratio mrope_section mrope_interleaved beta_fast alpha short_mscale truncate
        max_position_embeddings original_max_position_embeddings type seq_length mscale
    """
    odd = [None, True, 0, -1, 1, 2, 0.5, 1e-320, 1e308, "x" * 999, [], [1, 2, 3], [[]]]
    odd += [{}, {"0": 1}, {"0": {"head_dim": 8}}, ["full_attention"], [0] * 999]
    models = ["llama", "gemma3_text", "qwen", "chatglm", "qwen3_vl", "internlm", "new"]
    kinds = ["default", "linear", "dynamic", "yarn", "llama3", "proportional", "mrope"]
    rng, built = random.Random(0), 0

    def noise():
        return {
            key: rng.choice(odd) for key in rng.sample(keys.split(), rng.randrange(3))
        }

    for _ in range(3000):
        scaling = {"type": rng.choice(kinds), "factor": 2} | noise()
        config = (
            HEAD | {"model_type": rng.choice(models), "rope_scaling": scaling} | noise()
        )
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            try:
                outcome = pk.rope_tables_from_config(
                    config, [0, 9999], layer_type="full_attention"
                )
            except ValueError as error:
                outcome = str(error)
        if isinstance(outcome, str):
            assert len(outcome) < 400, outcome
            assert "config" in outcome or "positions" in outcome, config
        else:
            assert np.isfinite(outcome).all(), config
            built += 1
    assert built > 500
