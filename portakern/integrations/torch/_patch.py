"""Send PyTorch's own attention operators to portakern, on this thread.

Our kernels wait under a dispatch key that PyTorch does not use, and `patch` turns that
key on, as autocast does its own. Every other operator skips the key at no cost. A
``TorchFunctionMode`` would instead pass each one through Python, and turn off the fused
path of ``nn.TransformerEncoder``.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import _C, _ops
from torch.compiler import config

from portakern.integrations.torch import _fused, _sdpa
from portakern.integrations.torch._checkpoints import repeat_in_checkpoints

Function = Callable[..., Any]

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY: Any = _C._parse_dispatch_key(_KEY_NAME)
_KEYS = _C.DispatchKeySet(_KEY)
_CACHE_TAG = " portakern"


@contextmanager
def patch() -> Iterator[None]:
    """Make existing PyTorch code use `scaled_dot_product_attention`.

    This reaches every caller of PyTorch's function, however it was imported, and the
    fused paths of ``nn.MultiheadAttention`` and ``nn.TransformerEncoderLayer``. Like
    ``torch.no_grad``, it holds for the calling thread, nests, and is also a decorator.

    Examples
    --------
    >>> import torch
    >>> from portakern.integrations.torch import patch
    >>> layer = torch.nn.TransformerEncoderLayer(64, 4, batch_first=True)
    >>> with patch():
    ...     layer(torch.randn(1, 512, 64)).shape
    torch.Size([1, 512, 64])
    """
    if torch.compiler.is_dynamo_compiling():
        with _InCompiledCode():
            yield
        return
    # The compiler's cache on disk does not see the key, and other programs share it.
    tag = config.cache_key_tag
    config.cache_key_tag = tag.removesuffix(_CACHE_TAG) + _CACHE_TAG
    try:
        with _C._IncludeDispatchKeyGuard(_KEY):
            yield
    finally:
        config.cache_key_tag = tag


class _InCompiledCode(torch.overrides.TorchFunctionMode):
    """The compiler cannot follow a change of keys. It follows this instead."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is _C._nn.scaled_dot_product_attention:
            function = _sdpa.scaled_dot_product_attention
        return function(*arguments, **(options or {}))


def _kernel(attempt: Function, hand_over: Function) -> Function:
    def kernel(*arguments: Any, **options: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(_KEYS):
            if (out := attempt(*arguments, **options)) is None:
                return hand_over(*arguments, **options)
        repeat_in_checkpoints(patch)
        return out

    return kernel


def _register() -> list[torch.library.Library]:
    library: Any = torch.library.Library
    everything, aten = (library(x, "IMPL", _KEY_NAME) for x in ("_", "aten"))
    everything.fallback(torch.library.fallthrough_kernel)
    aten.impl("scaled_dot_product_attention", _kernel(_sdpa.attempt, _sdpa.hand_over))
    fused = _kernel(_fused.attempt, torch._native_multi_head_attention)
    aten.impl("_native_multi_head_attention", fused)
    # Such operators as torch.cond and FlexAttention dispatch in Python, by these lists.
    _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for operator in _ops._higher_order_ops.values():
        operator.fallthrough(_KEY)  # type: ignore[no-untyped-call]
    return [everything, aten]


_LIBRARIES = _register()  # They unregister when they are freed.
