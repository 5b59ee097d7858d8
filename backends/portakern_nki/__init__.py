"""The AWS Neuron back end: NKI kernels for Trn2 and Trn3.

`launch` prepares each call's arrays, and `kernels` holds what runs on the chip. Both
import NKI, so they are loaded only once it is known to be there.
"""

import importlib

from portakern._contract.backend import Operation, Run
from portakern._contract.calls import Call
from portakern_nki.runtime.installation import describe as describe
from portakern_nki.runtime.installation import require_core_count, require_nki

# The 64-bit ones are for small arguments, which are narrowed before a launch.
DTYPES = ("float16", "bfloat16", "float32", "float64", "bool", "int32", "int64")


def _operation(launcher: str, fields: str) -> Operation:
    def prepare(form: Call) -> Run:
        require_nki()
        require_core_count()
        run: Run = importlib.import_module(f"{__name__}.launch.{launcher}").prepare(
            form
        )
        return run

    return Operation(prepare, fields)


_KEY_RANGE = (
    "q_offset behind ahead start stop q_offsets starts stops "
    "first_head first_query first_key"
)
# These are named only so that the launchers can decline them with the reason.
_DROPOUT = "dropout seed seeds batch_rows"
_ATTENTION = (
    f"q k v scale softcap mask bias alibi_slopes {_KEY_RANGE} {_DROPOUT} "
    "unrounded seq_major"
)

OPERATIONS = {
    "rope": _operation(
        "rope",
        "q k cos sin offset offsets positions interleaved inverse "
        "q_weight k_weight eps seq_major",
    ),
    "attention": _operation("attention", f"{_ATTENTION} sinks return_lse return_rest"),
    "attention_backward": _operation(
        "backward",
        f"{_ATTENTION} result dout lse lse_rest dlse return_dbias return_dmask",
    ),
    "lightning_indexer": _operation(
        "indexer", f"q k scale {_KEY_RANGE} weights top_k return_scores seq_major"
    ),
}
