"""Launch the attention kernel, or the two that split its keys between the cores."""

from array_api_compat import array_namespace

from portakern._contract.backend import Run
from portakern._contract.calls import AttentionCall, Results
from portakern_nki.kernels.attention import attention, merge_sums, softmax_sums
from portakern_nki.kernels.cores import CORES
from portakern_nki.kernels.spans import KEY_TILE
from portakern_nki.kernels.tiles import PARTITIONS
from portakern_nki.launch.arrays import check_keyed_call, check_keyed_form, stored
from portakern_nki.launch.program import launch
from portakern_nki.launch.rows import Rows
from portakern_nki.launch.scoring import lower
from portakern_nki.launch.size import attention_size, check_size
from portakern_nki.launch.spans import key_spans

# Past these, evening out the cores' work is not worth a second launch.
MOST_TASKS_TO_SPLIT, FEWEST_KEYS_TO_SPLIT = 7, 4 * KEY_TILE


def prepare(form: AttentionCall) -> Run:
    check_keyed_form(form)
    return run


def run(call: AttentionCall) -> Results:
    check_keyed_call(call)
    rows, sinks = Rows(call), call.sinks
    spans, parts = key_spans(call, rows.folds), _count_parts(call, rows)
    check_size(attention_size(call, rows, spans, parts))
    if sinks is not None:
        shape = (1, *rows.shape[1:], 1)
        sinks = array_namespace(sinks).broadcast_to(sinks[:, None, None], shape)
        sinks = rows.fold(sinks)
    k, v = stored(call.kv.k, call.seq_major), stored(call.kv.v, call.seq_major)
    q, lowered = rows.to_kernel(call.q), lower(call, rows, spans)
    if parts == 1:
        out, *lses = launch(attention, q, k, v, sinks, call.return_rest, *lowered)
    else:
        *rules, seeing, seen = lowered
        sums = launch(softmax_sums, q, k, v, parts, *rules, seen)
        settings = call.return_rest, call.seq_major, call.results[0].dtype
        out, *lses = launch(merge_sums, *sums, parts, sinks, seeing, *settings)
    return rows.from_kernel(out), *(x.reshape(rows.shape) for x in lses)


def _count_parts(call: AttentionCall, rows: Rows) -> int:
    """Split the keys if the queries are too few to share evenly, as in decoding.

    The number of cores has no say, so the bits do not depend on it.
    """
    batch, heads, q_len, _ = rows.folded_shape(call.q.shape)
    tasks = batch * heads
    uneven = q_len <= PARTITIONS and tasks % CORES and tasks <= MOST_TASKS_TO_SPLIT
    return CORES if uneven and call.kv.kv_len >= FEWEST_KEYS_TO_SPLIT else 1
