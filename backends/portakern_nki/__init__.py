"""The AWS Neuron back end: NKI kernels for Trn2 and Trn3.

`launch` prepares each call's arrays, and `kernels` holds what runs on the chip. Both
import NKI, so they are loaded only once it is known to be there.
"""

from portakern._contract import (
    AttentionCall,
    BackwardCall,
    DeclinedError,
    IndexerCall,
    Results,
    RopeCall,
    SparseCall,
)
from portakern_nki.runtime.installation import describe as describe
from portakern_nki.runtime.installation import require_nki


def rope(call: RopeCall) -> Results:
    require_nki()
    from portakern_nki.launch.rope import run

    return run(call)


def attention(call: AttentionCall) -> Results:
    require_nki()
    from portakern_nki.launch.attention import run

    return run(call)


def attention_backward(call: BackwardCall) -> Results:
    require_nki()
    from portakern_nki.launch.backward import run

    return run(call)


def lightning_indexer(call: IndexerCall) -> Results:
    require_nki()
    from portakern_nki.launch.indexer import run

    return run(call)


def sparse_attention(call: SparseCall) -> Results:
    raise DeclinedError("there is no NKI kernel for sparse attention")
