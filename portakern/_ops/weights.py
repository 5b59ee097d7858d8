"""The public call for attention's weights."""

from portakern._arguments.dropout import with_dropout
from portakern._arguments.frame import Frame, Layout
from portakern._arguments.key_range import MOVING, Bounds, Window, lower_key_range
from portakern._arguments.key_values import check_keys, refuse_eight_bits
from portakern._arguments.operands import lower_scoring, per_head
from portakern._contract.calls import WeightsCall
from portakern._contract.dtypes import Array
from portakern._plans.signature import planned


@planned(*MOVING, "seed")
def attention_weights(
    q: Array,
    k: Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: Array | int | None = None,
    key_range: Bounds | None = None,
    mask: Array | None = None,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: Array | int | None = None,
    layout: Layout = "bhsd",
) -> Array:
    """Compute the weights that `attention` gives the values, in order to look at them.

    With the same options, `attention` is ``weights @ v``. Unlike it, this stores a
    number for every pair, and runs as array code on the arrays' own device. For a few
    rows, slice `q` and give `q_offset`.

    Parameters
    ----------
    q, k : arrays
        As in `attention`.
    causal, window, q_offset, key_range, mask, bias, alibi_slopes
        As in `attention`.
    scale, softcap, sinks, dropout, seed, layout
        Likewise. Dropout always needs its `seed` here, and its pattern follows a
        query's index in `q`, not its position.

    Returns
    -------
    weights : array, shape ``(*batch, q_heads, q_len, kv_len)``
        In either layout, with the dtype of `q`. Hidden keys get zero.

    Examples
    --------
    >>> q = k = np.zeros((2, 4))
    >>> pk.attention_weights(q, k, causal=True)
    array([[1. , 0. ],
           [0.5, 0.5]])
    """
    frame = Frame("q", q, layout)
    refuse_eight_bits("attention_weights", k=k)
    kv = check_keys(frame, k)
    keys = lower_key_range(frame, kv, causal, window, q_offset, key_range, alibi_slopes)
    scoring = lower_scoring(frame, kv, keys, scale, softcap, mask, bias, alibi_slopes)
    scoring = with_dropout(frame, scoring, dropout, seed)
    call = WeightsCall(frame.lead, kv, scoring, per_head(frame, "sinks", sinks))
    return frame.drop_axes(*frame.run(call, "portable", 1))
