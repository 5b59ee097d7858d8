"""Fine-tune all-MiniLM-L6-v2, dropout included, with our attention and with "sdpa".

The task is to say which of four modules of the standard library a passage comes from.
Both sides start from the same weights and see the same batches, but drop other weights.
"""

import copy
import importlib
import inspect
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import portakern as pk
from benches.harness import machine
from benches.harness.checking import WrongResultError
from benches.harness.race import OURS, compare
from benches.harness.section import Row, Settings
from benches.harness.timing import Effort, Timing, alternate
from portakern.integrations.transformers import register

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CASES = {"fine-tune, short": (16, 64), "fine-tune, long": (2, 512)}  # rows and tokens
_SOURCES = "argparse", "_pydecimal", "tarfile", "threading"
_STEPS, _HELD_OUT_BATCHES = 20, 4
_ENCODER_RATE, _HEAD_RATE = 1e-4, 1e-2
_LOGIT_TOLERANCE = 1e-3


class Batch(NamedTuple):
    tokens: Tensor
    mask: Tensor
    labels: Tensor


def run(settings: Settings) -> Iterator[Row]:
    names = list(filter(settings.selects, CASES))
    if not names:
        return
    if settings.backend != "numba":
        raise SystemExit("the model runs on the default back end; leave out --backend")
    encoder, texts = load()
    for name in names:
        with machine.thread_count(pk.get_num_threads()), warnings.catch_warnings():
            warnings.simplefilter("error", pk.FallbackWarning)
            row = _measure(encoder, texts, *CASES[name])
        yield {"name": name} | row


def load() -> tuple[Any, list[Tensor]]:
    """Return the pretrained encoder, and each source's tokens."""
    from transformers import AutoModel, AutoTokenizer

    sources = [inspect.getsource(importlib.import_module(x)) for x in _SOURCES]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = tokenizer(sources, add_special_tokens=False, verbose=False).input_ids
    encoder = AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    return encoder, [torch.tensor(text) for text in texts]


def _draw(texts: Sequence[Tensor], count: int, rows: int, length: int) -> list[Batch]:
    """Cut passages from the texts in turn. Up to a quarter of each row is padding."""
    labels = torch.arange(count * rows) % len(texts)
    starts = [int(torch.randint(len(texts[x]) - length, ())) for x in labels]
    passages = [texts[x][i : i + length] for x, i in zip(labels, starts, strict=True)]
    lengths = torch.randint(length * 3 // 4, length + 1, (len(labels), 1))
    whole = torch.stack(passages), torch.arange(length) < lengths, labels
    return [*map(Batch, *(torch.split(x, rows) for x in whole))]


class _Learner:
    """A copy of the encoder, with a linear head on the mean of its tokens."""

    def __init__(self, encoder: Any, head: Any, name: str, batches: list[Batch]):
        self.encoder, self.head = copy.deepcopy((encoder, head))
        self.encoder.set_attn_implementation(name)
        self.batches = iter(batches)
        groups = [
            {"params": self.encoder.parameters(), "lr": _ENCODER_RATE},
            {"params": self.head.parameters(), "lr": _HEAD_RATE},
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)

    def logits(self, batch: Batch) -> Any:
        states = self.encoder(batch.tokens, attention_mask=batch.mask).last_hidden_state
        real = batch.mask[..., None]
        return self.head((states * real).sum(1) / real.sum(1))

    def predict(self, batches: list[Batch]) -> Tensor:
        self.encoder.eval()
        with torch.no_grad():
            return torch.cat([self.logits(batch) for batch in batches])

    def step(self, _: float) -> float:
        """Take one step as a turn, and return its time."""
        self.encoder.train()
        batch, start = next(self.batches), time.perf_counter()
        torch.autograd.backward(cross_entropy(self.logits(batch), batch.labels))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter() - start


def _measure(encoder: Any, texts: Sequence[Tensor], rows: int, length: int) -> Row:
    register()
    torch.manual_seed(0)
    head = torch.nn.Linear(encoder.config.hidden_size, len(texts))
    starts, ends = zip(*(x.tensor_split([len(x) * 4 // 5]) for x in texts), strict=True)
    batches = _draw(starts, _STEPS, rows, length)
    unseen = _draw(ends, _HELD_OUT_BATCHES, rows, length)
    labels = torch.cat([batch.labels for batch in unseen])
    sides = {name: _Learner(encoder, head, name, batches) for name in (OURS, "sdpa")}

    first = {name: side.predict(unseen) for name, side in sides.items()}
    error = (first[OURS] - first["sdpa"]).abs().max()
    if not error <= _LOGIT_TOLERANCE:
        raise WrongResultError(f"the two models' logits differ by {error:.2g}")
    times = alternate({name: x.step for name, x in sides.items()}, Effort(_STEPS, 0))
    last = {name: side.predict(unseen) for name, side in sides.items()}
    losses = {
        name: [float(cross_entropy(x[name], labels)) for x in (first, last)]
        for name in sides
    }
    timings = {name: Timing.of(each) for name, each in times.items()}
    about = {"shape": f"{rows} x {length}", "losses": losses}
    return about | compare(timings.pop(OURS), timings)
