"""Hear every way in which transformers asks for attention's weights."""

# mypy: allow-untyped-calls

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.utils.output_capturing import _active_collector

from portakern._libraries.torch.eager import is_transforming


def are_wanted(module: Any, options: dict[str, Any]) -> bool:
    asked = options.get("output_attentions")
    if asked is None:
        asked = getattr(getattr(module, "config", None), "output_attentions", False)
    # Layers such as GPT-2's and SAM's do not hand the keyword on. Hooks collect their
    # weights, into lists that a compiled graph finds in a plain attribute.
    compiling = torch.compiler.is_compiling()
    lists = _active_collector.global_var if compiling else _active_collector.get()
    return bool(asked) or any(name.endswith("attentions") for name in lists or ())


def outside_checkpoints() -> AbstractContextManager[Any]:
    """Keep what the weights' gradient needs, even within a checkpointed layer.

    That layer must save the same tensors when it is replayed, and by then the hooks no
    longer ask for weights.
    """
    if torch.compiler.is_compiling() or is_transforming():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)


def allow_in_configs(name: str) -> None:
    """Exempt us where a config refuses ``output_attentions`` to all but "eager"."""
    base: Any = PreTrainedConfig
    flag, validate = base.output_attentions, base.validate_output_attentions
    if validate.__module__ == __name__:
        return

    def set_flag(config: Any, value: bool) -> None:
        if config._attn_implementation == name:
            config._output_attentions = value
        else:
            flag.fset(config, value)

    def validate_output_attentions(config: Any) -> None:
        if config._attn_implementation != name:
            validate(config)

    base.output_attentions = flag.setter(set_flag)
    base.validate_output_attentions = validate_output_attentions
    # Each class that exists has already listed its checks, for loading and saving.
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
        checks = vars(kind).get("__class_validators__", [])
        if validate in checks:
            checks[checks.index(validate)] = validate_output_attentions
