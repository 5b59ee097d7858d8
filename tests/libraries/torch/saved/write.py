"""Export small programs that between them set every argument of every operation.

    PYTHONPATH=RELEASE:RELEASE/backends python write.py FOLDER

It uses only the public API, so it runs against any release. NAME.pt2 is a program, and
NAME.pt holds inputs with that release's results. A folder is written once, by a release
that saves a new format. A program's parameters name its inputs in `draw_inputs`.
"""

import argparse
import inspect
from pathlib import Path

import torch

import portakern as pk

Q_LEN, KV_LEN = 3, 7
OTHER_LENGTHS = [(2, 2), (4, 11), (6, 5)]  # (q_len, kv_len), for the dynamic program


def draw_inputs(q_len=Q_LEN, kv_len=KV_LEN):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    angles = 3 * normal(16, 2)
    return {
        "q": normal(2, 4, q_len, 4),
        "k": normal(2, 2, kv_len, 4),
        "v": normal(2, 2, kv_len, 3),
        "dout": normal(2, 4, q_len, 3),
        "dlse": normal(2, 4, q_len),
        "sinks": normal(4),
        "bias": normal(1, 4, q_len, kv_len),
        "visible": normal(2, 1, 1, kv_len) > -0.6,
        "offsets": torch.tensor([1, 3]),
        "starts": integers(0, 3, 2, q_len).int(),
        "stops": torch.tensor([[4], [6]]),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "positions": integers(0, 16, 2, q_len),
        "head_weight": normal(4),
        "token_weight": normal(8),
        "weights": normal(2, 4, q_len),
        "indices": integers(-1, kv_len, 2, 2, q_len, 4).int(),
    }


def _bshd(*arrays):
    return [x.transpose(1, 2) for x in arrays]


def _two_batch_axes(*arrays):
    return [torch.stack([x, x.flip(0), -x]) for x in arrays]


def rope(q, cos, sin, positions, offsets):
    per_token = cos[positions], sin[positions]
    cache = q.new_zeros(2, 4, 5, 4)
    pk.rope(q, cos, sin, offset=2, out=cache[:, :, 2:])
    return (
        cache,
        pk.rope(q, cos, sin, offset=offsets, interleaved=True),
        pk.rope(*_bshd(q), cos, sin, positions=positions, inverse=True, layout="bshd"),
        pk.rope(q, cos[:, :1], sin[:, :1], rotary_dim=2),
        pk.rope(q, *per_token),
        pk.rope(*_two_batch_axes(q), cos, sin, offset=5),
    )


def qk_norm_rope(q, k, head_weight, token_weight, cos, sin, positions):
    k, rest = k[:, :, :Q_LEN], (head_weight, token_weight, cos, sin)
    q_out, k_out = (x.new_zeros(x.shape) for x in _bshd(q, k))
    pk.qk_norm_rope(*_bshd(q, k), *rest, offset=4, layout="bshd", out=(q_out, k_out))
    options = {"positions": positions, "interleaved": True, "eps": 0.5}
    return q_out, k_out, *pk.qk_norm_rope(q, k, *rest, **options)


def key_ranges(q, k, v, offsets, starts, stops):
    return (
        pk.attention(q, k, v),
        pk.attention(q, k, v, causal=True),
        pk.attention(q, k, v, window=(2, 1), q_offset=3),
        pk.attention(q, k, v, window=(1, None), q_offset=-1),
        pk.attention(q, k, v, causal=True, q_offset=-2),
        pk.attention(q, k, v, window=(1, 0), q_offset=offsets),
        pk.attention(q, k, v, key_range=(1, 5)),
        pk.attention(q, k, v, key_range=(starts, stops)),
        pk.attention(q, k, v, causal=True, q_offset=2, key_range=(1, stops)),
    )


def scoring(q, k, v, visible, bias, sinks):
    return (
        pk.attention(q, k, v, mask=visible, scale=0.9),
        pk.attention(q, k, v, mask=bias, softcap=1.5),
        *pk.attention(*_bshd(q, k, v), sinks=sinks, return_lse=True, layout="bshd"),
        pk.attention(*_two_batch_axes(q, k, v), causal=True),
        pk.attention(q[0, 0], k[0, 0], v[0, 0]),
        pk.attention(q, k[:, :, :0], v[:, :, :0]),
    )


def dtypes(q, k, v, indices):
    halves = [x.bfloat16() for x in (q, k, v)]
    dense, sparse = (q.new_zeros(2, 4, Q_LEN, 3) for _ in range(2))
    pk.attention(*halves, causal=True, out=dense)
    pk.sparse_attention(*halves, indices, out=sparse)
    return (
        dense,
        sparse,
        pk.attention(q.half(), k.half(), v.half()),
        pk.attention(q, *halves[1:]),
        pk.attention(q.double(), k.double(), v.double()),
    )


def attention_backward(q, k, v, dout, dlse, bias, starts, stops):
    first = {"mask": bias, "softcap": 1.5, "scale": 0.9, "key_range": (starts, stops)}
    results = pk.attention(q, k, v, return_lse=True, **first)
    gradients = pk.attention_backward(dout, q, k, v, *results, dlse=dlse, **first)
    second = {"window": (2, 1), "q_offset": 2, "key_range": (1, 5), "layout": "bshd"}
    dout, q, k, v = _bshd(dout, q, k, v)
    results = pk.attention(q, k, v, return_lse=True, **second)
    return *gradients, *pk.attention_backward(dout, q, k, v, *results, **second)


def merge_attention(q, k, v, sinks):
    parts = [
        pk.attention(q, k, v, key_range=keys, return_lse=True)
        for keys in ((None, 3), (3, None))
    ]
    return pk.merge_attention(*zip(*parts, strict=True), sinks=sinks)


def lightning_indexer(q, k, weights, offsets, starts, stops):
    return (
        *pk.lightning_indexer(q, k, weights, 3, causal=True, return_scores=True),
        pk.lightning_indexer(q, k, weights, 9, key_range=(1, 6)),
        pk.lightning_indexer(q, k, weights, 4, key_range=(starts, stops)),
        pk.lightning_indexer(
            *_bshd(q, k, weights), 4, causal=True, q_offset=offsets, layout="bshd"
        ),
    )


def sparse_attention(q, k, v, indices, sinks):
    options = {"scale": 0.9, "sinks": sinks, "return_lse": True}
    return (
        *pk.sparse_attention(q, k, v, indices, **options),
        pk.sparse_attention(*_bshd(q, k, v), indices[:, :1].long(), layout="bshd"),
    )


def named_backends(q, k, v, cos, sin):
    q = pk.rope(q, cos, sin, offset=1, backend="portable")
    return (pk.attention(q, k, v, causal=True, backend="numba"),)


def dynamic_lengths(q, k, v, cos, sin, offsets):
    q = pk.rope(q, cos, sin, offset=offsets)
    return (
        pk.attention(q, k, v),
        pk.attention(q, k, v, causal=True),
        pk.attention(q, k, v, window=(2, 0)),
        pk.attention(q, k, v, causal=True, q_offset=offsets),
    )


PROGRAMS = [
    rope,
    qk_norm_rope,
    key_ranges,
    scoring,
    dtypes,
    attention_backward,
    merge_attention,
    lightning_indexer,
    sparse_attention,
    named_backends,
    dynamic_lengths,
]


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, inputs):
    shapes = None
    if function is dynamic_lengths:
        queries, keys = ({2: torch.export.Dim.DYNAMIC} for _ in range(2))
        shapes = ((queries, keys, keys, None, None, None),)
    program = torch.export.export(Program(function), inputs, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    return program


def gradients_of(function, inputs, douts):
    """Give each float input's gradient. One at a time, as a kernel serves only some."""
    gradients = []
    for place, x in enumerate(inputs):
        if x.is_floating_point():
            x = x.clone().requires_grad_()
            results = function(*inputs[:place], x, *inputs[place + 1 :])
            pairs = zip(results, douts, strict=True)
            outputs, seeds = zip(*(p for p in pairs if p[0].requires_grad), strict=True)
            gradients += torch.autograd.grad(outputs, x, seeds)
    return gradients


def record(function, inputs):
    """Run the function itself, so that a fault in exporting cannot be recorded too."""
    with torch.no_grad():
        results = [x.clone() for x in function(*inputs)]
    generator = torch.Generator().manual_seed(1)
    douts = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in results]
    return {
        "inputs": inputs,
        "results": results,
        "douts": douts,
        "gradients": gradients_of(function, inputs, douts),
    }


def write(folder):
    folder.mkdir(parents=True)
    for function in PROGRAMS:
        lengths = [(Q_LEN, KV_LEN)]
        if function is dynamic_lengths:
            lengths += OTHER_LENGTHS
        names = inspect.signature(function).parameters
        drawn = (draw_inputs(*each) for each in lengths)
        runs = [record(function, tuple(x[name] for name in names)) for x in drawn]
        path = folder / f"{function.__name__}.pt2"
        torch.export.save(export(function, runs[0]["inputs"]), path)
        torch.save(runs, path.with_suffix(".pt"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it must not exist yet")
    folder = parser.parse_args().folder
    print(f"exporting with {Path(pk.__file__).parent}")
    write(folder)
