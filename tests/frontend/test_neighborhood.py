"""`neighborhood_indices`, against its definition for one token at a time."""

import importlib
from itertools import product

import numpy as np
import pytest

import portakern as pk


def window(token, length, size, dilation, periodic):
    if periodic:
        return [(token + (x - size // 2) * dilation) % length for x in range(size)]
    kin = [x for x in range(length) if x % dilation == token % dilation]
    first = kin.index(token) - size // 2
    while first < 0:
        first += 1
    while first + size > len(kin):
        first -= 1
    return kin[first : first + size]


def naive(grid, *options):
    numbers = {place: i for i, place in enumerate(product(*map(range, grid)))}
    return [
        [numbers[x] for x in product(*map(window, place, grid, *options))]
        for place in numbers
    ]


@pytest.mark.parametrize("periodic", [False, True])
def test_every_window_of_a_short_axis(periodic):
    for length, size, dilation in product(range(1, 14), repeat=3):
        if size * dilation <= length:
            options = {"dilation": dilation, "periodic": periodic}
            indices = pk.neighborhood_indices(length, size, **options)
            assert indices.tolist() == naive([length], [size], [dilation], [periodic])


@pytest.mark.parametrize("rank", [2, 3, 4])
def test_each_axis_has_its_own_window(rng, rank):
    for _ in range(40 // rank**2 * 3):
        sizes, dilation = rng.integers(1, 7 - rank, rank), rng.integers(1, 3, rank)
        grid = sizes * dilation + rng.integers(3, size=rank)
        periodic = rng.random(rank) < 0.5
        indices = pk.neighborhood_indices(
            grid, tuple(sizes), dilation=list(dilation), periodic=periodic
        )
        assert (indices.dtype, indices.flags.c_contiguous) == (np.int32, True)
        assert indices.tolist() == naive(grid, sizes, dilation, periodic)


def test_windows_worked_by_hand():
    even = pk.neighborhood_indices(4, 2)
    assert even.tolist() == [[0, 1], [0, 1], [1, 2], [2, 3]]
    dilated = pk.neighborhood_indices(7, 3, dilation=2)
    assert dilated[4:].tolist() == [[2, 4, 6], [1, 3, 5], [2, 4, 6]]
    corner = pk.neighborhood_indices((4, 5), 3, periodic=(False, True))[0]
    assert corner.tolist() == [4, 0, 1, 9, 5, 6, 14, 10, 11]


@pytest.mark.parametrize(
    "library", ["torch", "jax.numpy", "dask.array", "array_api_strict"]
)
def test_like_sets_the_library_but_not_the_dtype(library):
    xp = importlib.import_module(library)
    like = xp.ones(2)
    indices = pk.neighborhood_indices((3, 4), 2, like=like)
    assert (type(indices), indices.dtype) == (type(like), xp.int32)
    assert np.asarray(indices).tolist() == naive((3, 4), (2, 2), (1, 1), (0, 0))
