"""Describe a sparse call's lists, and choose between tiles and teams for them.

Both passes make the same choice, so that they round each logit alike.
"""

from collections.abc import Callable

from portakern._contract.calls import ListingCall, Scoring
from portakern._contract.lists import blocks_of
from portakern_cupy.jobs import Lists, Teams
from portakern_cupy.launch.operands import Sizes, check_length, prepare_tensor
from portakern_cupy.launch.tiling import (
    Access,
    TiledKernel,
    Variant,
    Walk,
    choose_kernel,
    row_limit,
    variant_of,
)
from portakern_cupy.runtime.gpu import Hardware
from portakern_cupy.runtime.queue import WARP, ceil_div

TEAM_COLUMNS = 8  # kTeamColumns in teams.cuh

_MOST_HEADS_FOR_TEAMS = 4  # More fill over a quarter of the smallest tile.
_SHORT_LIST = 256  # Tiles would split a longer one among blocks.
_LONGEST_LIST = 4096  # A team's float32 sums have no second level.
_WARPS_TO_FILL_A_PROCESSOR = 16
_STEPS = (64, 32, 16)


def prepare_lists(form: ListingCall) -> Callable[[ListingCall], Lists]:
    indices, slots = prepare_tensor(form.indices), form.indices.shape[-1]
    check_length("indices_per_query", slots)

    def describe(call: ListingCall) -> Lists:
        check_length("kv_len", call.kv.kv_len)
        return Lists(indices(call.indices), slots, *blocks_of(call))

    return describe


def teams_for(sizes: Sizes, count: int) -> Teams:
    lanes = ceil_div(max(sizes.head_dim, sizes.value_dim), TEAM_COLUMNS)
    return Teams(count, 1 << (lanes - 1).bit_length())


def query_teams(hardware: Hardware, sizes: Sizes, lists: Lists) -> Teams | None:
    """Give each query a team, if tiles would be mostly empty and teams can serve."""
    if lists.q_block * lists.k_block > 1 or sizes.group > _MOST_HEADS_FOR_TEAMS:
        return None
    teams = teams_for(sizes, sizes.batch * sizes.kv_heads * sizes.group * sizes.q_len)
    warps = teams.count * teams.lanes // WARP
    busy = warps >= hardware.processors * _WARPS_TO_FILL_A_PROCESSOR
    longest = _LONGEST_LIST if busy else _SHORT_LIST
    return teams if teams.lanes <= WARP and lists.slots <= longest else None


def listed_variant(scoring: Scoring) -> Variant:
    """Sparse kernels have no third variant: their second adds the bias."""
    return variant_of(scoring) if scoring.bias is None else Variant.MODIFIED


def list_row_limit(hardware: Hardware, problems: int, rows: int) -> int:
    """Bound a block's rows, where each run of `rows` has tiles of its own."""
    return 32 if 16 < rows <= 32 else row_limit(hardware, problems, rows)


def tile_queries(
    hardware: Hardware,
    function: str,
    element: str,
    sizes: Sizes,
    lists: Lists,
    variant: Variant,
    access: Access = Access.DIRECT,
) -> tuple[TiledKernel, int]:
    """Choose a kernel that holds queries, and count a key head's tiles of them."""
    count, rows = ceil_div(sizes.q_len, lists.q_block), lists.q_block * sizes.group
    most_rows = list_row_limit(hardware, sizes.batch * sizes.kv_heads * count, rows)
    walk, grain, keys = Walk.GATHERED, None, lists.k_block
    if keys >= _STEPS[-1]:
        # The longest step with which a block's tiles are three quarters full.
        steps = (x for x in _STEPS if 3 * x * ceil_div(keys, x) <= 4 * keys)
        walk, grain = Walk.BLOCKED, next(steps, _STEPS[-1])
        keys = ceil_div(keys, grain) * grain
    check_length("keys_per_query", lists.slots * keys)
    dims = sizes.head_dim, sizes.value_dim
    chosen = choose_kernel(
        hardware, function, element, dims, most_rows, variant, access, walk, grain
    )
    return chosen, count * ceil_div(rows, chosen.tiling.rows)
