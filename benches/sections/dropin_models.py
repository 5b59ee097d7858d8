"""Time whole models inside ``patch()``, beside the same code outside it.

Their weights are random. They have few layers, since each takes as long as the next.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import portakern as pk
from benches.harness import machine
from benches.harness.checking import WrongResultError
from benches.harness.race import OURS, compare
from benches.harness.section import Row, Settings
from benches.harness.timing import take_turns
from portakern.integrations.torch import patch

_TOLERANCE = 1e-4  # of the largest result or gradient


class Model(NamedTuple):
    module: Any
    forward: Callable[[], Tensor]


class Case(NamedTuple):
    name: str
    build: Callable[[int, int], Model]
    rows: int
    tokens: int
    training: bool = False


def encoder(
    rows: int, tokens: int, dropout: float = 0.0, padded: bool = False
) -> Model:
    """Of MiniLM's sizes. If it is padded, rows are from a quarter full to full."""
    layer = nn.TransformerEncoderLayer(384, 12, 1536, dropout, "gelu", batch_first=True)
    module = nn.TransformerEncoder(layer, 2)
    lengths = torch.linspace(tokens // 4, tokens, rows)[:, None]
    padding = torch.arange(tokens) >= lengths if padded else None
    return Model(module, partial(module, torch.randn(rows, tokens, 384), None, padding))


def decoder(rows: int, tokens: int) -> Model:
    """Of SmolLM2-135M's sizes, without its output layer."""
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 256}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = AutoConfig.for_model("llama", num_hidden_layers=4, **sizes, **heads)
    module: Any = AutoModel.from_config(config, attn_implementation="sdpa")
    prompt = torch.randint(256, (rows, tokens))
    return Model(module, lambda: module(prompt, use_cache=False).last_hidden_state)


def decoder_step(rows: int, tokens: int) -> Model:
    module, prompt = decoder(rows, tokens).module, torch.randint(256, (rows, tokens))
    with torch.no_grad():
        cache = module(prompt[:, :-1]).cache

    def step() -> Any:
        out = module(prompt[:, -1:], cache=cache).last_hidden_state
        cache.crop(-1)
        return out

    return Model(module, step)


def vision(rows: int, tokens: int) -> Model:
    """ViT-B/16, on square images of about this many patches."""
    from transformers import AutoConfig, AutoModel

    side = 16 * int(tokens**0.5)
    config = AutoConfig.for_model("vit", num_hidden_layers=2, image_size=side)
    module: Any = AutoModel.from_config(config, add_pooling_layer=False)
    images = torch.randn(rows, 3, side, side)
    return Model(module, lambda: module(images).last_hidden_state)


def video(rows: int, tokens: int) -> Model:
    """One block of Wan, with a third of the 1.3B model's heads, on four frames."""
    from diffusers import WanTransformer3DModel

    module = WanTransformer3DModel(
        num_attention_heads=4, ffn_dim=2048, num_layers=1, text_dim=512
    )
    side = 2 * int((tokens // 4) ** 0.5)
    inputs = (
        torch.randn(rows, 16, 4, side, side),
        torch.ones(rows),
        torch.randn(rows, 128, 512),
    )
    return Model(module, lambda: module(*inputs).sample)


def _both(name: str, *sizes: Any) -> list[Case]:
    return [Case(name, *sizes), Case(f"{name}, train", *sizes)._replace(training=True)]


CASES = [
    *_both("encoder, short", encoder, 4, 512),
    Case("encoder, short, padded", partial(encoder, padded=True), 4, 512),
    Case("encoder, short, train, dropout", partial(encoder, dropout=0.1), 4, 512, True),
    *_both("encoder, long", encoder, 1, 8192),
    Case("decoder, short prompt", decoder, 1, 128),
    *_both("decoder, long prompt", decoder, 1, 2048),
    Case("decoder, early step", decoder_step, 1, 128),
    Case("decoder, late step", decoder_step, 1, 4096),
    *_both("vision transformer", vision, 8, 197),
    *_both("video block", video, 1, 4096),
]


def _step(model: Model) -> list[Tensor]:
    if not model.module.training:
        with torch.inference_mode():
            return [model.forward()]
    out, weights = model.forward(), [*model.module.parameters()]
    dout = torch.linspace(-1, 1, out.shape[-1]).expand_as(out)
    gradients = torch.autograd.grad(out, weights, dout, materialize_grads=True)
    return [out.detach(), *gradients]


def _check(name: str, ours: list[Tensor], theirs: list[Tensor]) -> None:
    for part in (slice(1), slice(1, None)):
        pairs = [*zip(ours[part], theirs[part], strict=True)]
        limit = _TOLERANCE * max((float(y.abs().max()) for _, y in pairs), default=0)
        if not all((x - y).abs().max() <= limit for x, y in pairs):
            raise WrongResultError(f"{name} differs inside patch()")


def measure(case: Case, settings: Settings) -> Row:
    torch.manual_seed(0)
    model = case.build(case.rows, case.tokens)
    sides = {OURS: patch()(partial(_step, model)), "stock": partial(_step, model)}
    drops = any(isinstance(x, nn.Dropout) and x.p for x in model.module.modules())
    model.module.train(
        case.training and not drops
    )  # Each side would drop other weights.
    _check(case.name, sides[OURS](), sides["stock"]())
    model.module.train(case.training)
    is_short = case.build is decoder_step
    timings = take_turns(
        sides, settings.effort.in_short_turns() if is_short else settings.effort
    )
    about = {"name": case.name, "shape": f"{case.rows} x {case.tokens}"}
    return about | compare(timings.pop(OURS), timings)


def run(settings: Settings) -> Iterator[Row]:
    if settings.backend != "numba":
        raise SystemExit("models run on the default back end; leave out --backend")
    for case in CASES:
        if settings.selects(case.name):
            with machine.thread_count(pk.get_num_threads()):
                row = measure(case, settings)
            yield row
