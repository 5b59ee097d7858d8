"""The adapter for MLX arrays."""

from typing import Any

import numpy as np

from portakern._contract.dtypes import Array
from portakern._libraries.base import RecordingLibrary


class MlxLibrary(RecordingLibrary):
    def __init__(self, xp: Any) -> None:
        super().__init__(xp, np.array)

    def constant(self, array: Array, refusal: str) -> Array:
        def refuse(*_: Any) -> None:
            raise TypeError(refusal)

        identity = self.xp.custom_function(lambda x: x)
        identity.vjp(refuse)
        identity.jvp(refuse)
        return identity(array)
