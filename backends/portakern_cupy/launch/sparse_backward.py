"""Launch the gradients of sparse attention."""

from math import prod

from portakern._contract.calls import BackwardCall, Results
from portakern._contract.dtypes import Array, acc_dtype
from portakern_cupy.jobs import (
    NeighborBackwardJob,
    PairGrid,
    SlotSumJob,
    SparseBackwardJob,
    Teams,
    Tensor,
)
from portakern_cupy.launch.backward import (
    count_key_slices,
    count_query_slices,
    prepare_start,
)
from portakern_cupy.launch.listings import add_pieces, find_listings
from portakern_cupy.launch.lists import (
    list_row_limit,
    listed_variant,
    prepare_lists,
    query_teams,
    teams_for,
    tile_queries,
)
from portakern_cupy.launch.operands import prepare_tensor, sizes_of
from portakern_cupy.launch.sums import add_splits
from portakern_cupy.launch.tiling import Variant, choose_kernel, tile_element
from portakern_cupy.runtime.gpu import Hardware, Kernel
from portakern_cupy.runtime.queue import Enqueue, LaunchQueue, ceil_div

_SUM_SLOTS = Kernel("sparse_sums.cu", "sum_slots")
_THREADS_TO_FILL_A_PROCESSOR = 1024
_MOST_ROWS_FOR_A_TEAM = 1024  # Its warp waits for it, and its sums have one level.
_MOST_ROWS_FOR_A_TILE = 2**28  # Kernels count twice as many in an int.
_FEWEST_TERMS_IN_SPLIT = 32
_MOST_SPLITS = 4096  # as many terms as a float32 sum may have


def prepare_sparse_backward(hardware: Hardware, form: BackwardCall) -> Enqueue:
    sizes, start, lists_of = sizes_of(form), prepare_start(form), prepare_lists(form)
    kernels, pairs = _Kernels(hardware, form), (*form.lse.shape, form.indices.shape[-1])
    dbias = prepare_tensor(form.results[3] if form.return_dbias else None)

    def enqueue(queue: LaunchQueue, call: BackwardCall) -> Results:
        results, backward = start(queue, call)
        job = SparseBackwardJob(backward, lists_of(call))
        summed = form.return_dbias and results[3].shape != pairs
        if summed:
            job.dlogits = queue.workspace(pairs[:3], pairs[3], kernels.dtype)
        elif form.return_dbias:
            job.dlogits = dbias(results[3])
        if teams := query_teams(hardware, sizes, job.lists):
            kernels.by_teams(queue, job, teams)
        else:
            kernels.by_tiles(queue, job, listed_variant(call.scoring))
        gradients, shape = (backward.dk, backward.dv), backward.inputs.shape
        add_pieces(queue, job.listings, job.lists, gradients, sizes.batch, shape)
        if summed:
            kernels.sum_slots(queue, job.dlogits, pairs, results[3], dbias(results[3]))
        return results

    return enqueue


class _Kernels:
    """Each way finds dq and the logits' gradient, then the listings, then dk and dv."""

    def __init__(self, hardware: Hardware, form: BackwardCall) -> None:
        self.dtype = acc_dtype(form.q)
        self._hardware, self._sizes = hardware, sizes_of(form)
        self._element = tile_element(hardware, form.q, form.kv.k, form.dout)
        self._problems = self._sizes.batch * self._sizes.kv_heads
        self._full_threads = hardware.processors * _THREADS_TO_FILL_A_PROCESSOR

    def by_teams(
        self, queue: LaunchQueue, job: SparseBackwardJob, teams: Teams
    ) -> None:
        def launch(name: str, teams: Teams) -> None:
            kernel = Kernel("neighbors_backward.cu", f"{name}<{self.dtype}>")
            threads = teams.count * teams.lanes
            queue.launch_threads(kernel, threads, NeighborBackwardJob(job, teams))

        launch("neighbor_dq", teams)
        sizes, enough = self._sizes, self._full_threads // teams.lanes
        job.listings = find_listings(
            queue, sizes, job, self.dtype, enough, _MOST_ROWS_FOR_A_TEAM
        )
        workers = job.listings.pieces + job.lists.key_blocks
        launch("neighbor_dkdv", teams_for(sizes, self._problems * workers))

    def by_tiles(
        self, queue: LaunchQueue, job: SparseBackwardJob, variant: Variant
    ) -> None:
        hardware, sizes, lists = self._hardware, self._sizes, job.lists
        grid = job.backward
        (tiling, kernel, _), grid.row_tiles = tile_queries(
            hardware, "sparse_dq", self._element, sizes, lists, variant
        )
        grid.slices = count_query_slices(sizes, tiling)
        blocks = self._problems * grid.row_tiles * grid.slices
        queue.launch(kernel, blocks, tiling.threads, type(job).from_buffer_copy(job))

        dims = sizes.head_dim, sizes.value_dim
        rows = list_row_limit(
            hardware, self._problems * lists.key_blocks, lists.k_block
        )
        tiling, kernel, wave_blocks = choose_kernel(
            hardware, "sparse_dkdv", self._element, dims, rows, variant
        )
        grid.row_tiles = ceil_div(lists.k_block, tiling.rows)
        grid.slices = count_key_slices(sizes, tiling)
        each = grid.row_tiles * grid.slices
        enough = ceil_div(wave_blocks, each)
        job.listings = find_listings(
            queue, sizes, job, self.dtype, enough, _MOST_ROWS_FOR_A_TILE
        )
        workers = job.listings.pieces + lists.key_blocks
        queue.launch(kernel, self._problems * workers * each, tiling.threads, job)

    def sum_slots(
        self,
        queue: LaunchQueue,
        dlogits: Tensor,
        pairs: tuple[int, ...],
        dbias: Array,
        out: Tensor,
    ) -> None:
        batch, heads, queries, slots = owned = dbias.shape
        summed = [n // own for n, own in zip(pairs, owned, strict=True)]
        elements, terms = prod(owned), prod(summed)
        most = min(ceil_div(terms, _FEWEST_TERMS_IN_SPLIT), _MOST_SPLITS)
        splits, parts = min(ceil_div(self._full_threads, elements), most), out
        if splits > 1:
            parts = queue.workspace((batch * splits, heads, queries), slots, self.dtype)
        grids = PairGrid(*owned), PairGrid(*summed)
        job = SlotSumJob(dlogits, parts, *grids, elements * splits, terms, splits)
        queue.launch_threads(_SUM_SLOTS, job.threads, job)
        if splits > 1:
            add_splits(queue, parts, splits, out, owned, self.dtype)
