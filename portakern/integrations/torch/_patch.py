"""Send PyTorch's own attention operators to portakern, on this thread.

Our kernels wait under a dispatch key that PyTorch does not use, and `patch` turns that
key on, as autocast does its own. Every other operator skips the key at no cost. A
``TorchFunctionMode`` would instead pass each one through Python, and turn off the fused
path of ``nn.TransformerEncoder``.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import _C, _ops
from torch.compiler import config, is_compiling, is_exporting
from torch.utils._contextlib import context_decorator

from portakern.integrations.torch import _fused, _sdpa
from portakern.integrations.torch._checkpoints import (
    is_repeating_pytorch,
    repeat_in_checkpoints,
)

Function = Callable[..., Any]
Decorated = TypeVar("Decorated", bound=Function)

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY: Any = _C._parse_dispatch_key(_KEY_NAME)
_KEYS = _C.DispatchKeySet(_KEY)
_CACHE_TAG = " portakern"


def patch() -> "_Patch":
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
    return _Patch()


class _Patch:
    """`contextmanager` alone, as a decorator, would miss the body of a generator."""

    def __init__(self) -> None:
        self._block = _patched()

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._block.__exit__(*exception)

    def __call__(self, function: Decorated) -> Decorated:
        decorate: Any = context_decorator
        return cast(Decorated, decorate(_patched, function))


class _Thread(threading.local):
    # Tasks and generators leave their blocks in any order, so the blocks are counted.
    blocks = 0


_THREAD = _Thread()


def _count_blocks(blocks: int) -> None:
    _THREAD.blocks = blocks
    _C._dispatch_tls_set_dispatch_key_included(_KEY, blocks > 0)


@contextmanager
def _patched() -> Iterator[None]:
    if torch.compiler.is_dynamo_compiling():
        with _InCompiledCode():
            yield
        return
    if not _THREAD.blocks:  # Those around this block will enter it again.
        repeat_in_checkpoints(_unpatched)
    # The compiler's cache on disk does not see the key, and other programs share it.
    config.cache_key_tag += _CACHE_TAG
    _count_blocks(_THREAD.blocks + 1)
    try:
        yield
    finally:
        _count_blocks(max(_THREAD.blocks - 1, 0))
        config.cache_key_tag = config.cache_key_tag.removesuffix(_CACHE_TAG)


@contextmanager
def _unpatched() -> Iterator[None]:
    blocks, tag = _THREAD.blocks, config.cache_key_tag
    config.cache_key_tag = tag.replace(_CACHE_TAG, "")
    _count_blocks(0)
    try:
        yield
    finally:
        _count_blocks(blocks)
        config.cache_key_tag = tag


class _InCompiledCode(torch.overrides.TorchFunctionMode):
    """The compiler cannot follow a change of keys. It follows this instead."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is _C._nn.scaled_dot_product_attention:
            function = _sdpa.scaled_dot_product_attention
        return function(*arguments, **(options or {}))


def _is_off() -> bool:
    if is_compiling():
        return is_exporting()  # `run_decompositions` traces down to this key.
    return _C._current_graph_task_id() >= 0 and is_repeating_pytorch()


def _kernel(attempt: Function, hand_over: Function) -> Function:
    def kernel(*arguments: Any, **options: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(_KEYS):
            out = None if _is_off() else attempt(*arguments, **options)
            if out is None:
                return hand_over(*arguments, **options)
        repeat_in_checkpoints(_patched)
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
