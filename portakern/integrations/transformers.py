"""Run the attention of Hugging Face transformers models on portakern."""

__all__ = ["register"]

_NAME = "portakern"


def register() -> None:
    """Make ``attn_implementation="portakern"`` available to transformers models.

    It registers both the attention function and the mask that goes with it.
    It also lets a config that names portakern set ``output_attentions``, and has
    sparse models hand over their choice of keys in place of a dense mask.
    Calling it again does no harm.

    Examples
    --------
    >>> from portakern.integrations.transformers import register
    >>> register()
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    from portakern.integrations._attention import attend
    from portakern.integrations._own_layers import add_to_tables
    from portakern.integrations._range_mask import build_mask
    from portakern.integrations._sparse_models import keep_choices
    from portakern.integrations._weights import allow_in_configs

    AttentionInterface.register(_NAME, attend)
    AttentionMaskInterface.register(_NAME, build_mask)
    add_to_tables(_NAME)
    keep_choices(_NAME)
    allow_in_configs(_NAME)
