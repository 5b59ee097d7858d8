"""Chat with SmolLM2-135M-Instruct in NumPy and portakern, with no framework.

    pip install '.[examples]'
    python examples/generate.py "Why is the sky blue?" "Name three rivers."

The first run downloads the model, about 270 MB. Prompts are answered as one batch.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers.decoders import DecodeStream

import portakern as pk

if not __package__:  # A script's path has only its own folder.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from examples.smollm import CHAT, Array, Model, download, load_tokenizer


@dataclass
class Cache:
    """Every layer's keys and values, as (layer, batch, kv_heads, capacity, dim)."""

    keys: Array
    values: Array
    padding: Array  # how many slots at the start of each batch row hold no token
    length: int = 0


class Llama(Model):
    """The model with a row of a contiguous cache for each prompt."""

    def new_cache(self, padding: Array, capacity: int) -> Cache:
        shape = 2, self.layers, len(padding), self.kv_heads, capacity, self.head_dim
        keys, values = np.empty(shape, np.float32)
        return Cache(keys, values, padding)

    def forward(self, tokens: Array, cache: Cache) -> Array:
        """Append (batch, seq) tokens to the cache, and return their hidden states."""
        start, stop = cache.length, cache.length + tokens.shape[1]
        keys, values = cache.keys[..., :stop, :], cache.values[..., :stop, :]

        def append_and_attend(layer: int, q: Array, k: Array, v: Array) -> Array:
            keys[layer, :, :, start:] = k.swapaxes(1, 2)
            values[layer, :, :, start:] = v.swapaxes(1, 2)
            filled = keys[layer], values[layer]
            return self.attend(q.swapaxes(1, 2), *filled, cache.padding).swapaxes(1, 2)

        # Each row counts from its own first token. Padding may take any position.
        positions = (np.arange(start, stop) - cache.padding[:, None]).clip(0)
        hidden = self.hidden_states(tokens, positions, append_and_attend)
        cache.length = stop
        return hidden

    def attend(self, q: Array, k: Array, v: Array, padding: Array) -> Array:
        # The queries are the newest tokens, and no one sees the padding on the left.
        visible = padding[:, None], None
        out: Array = pk.attention(q, k, v, causal=True, key_range=visible)
        return out


def pad_left(prompts: Sequence[Sequence[int]]) -> tuple[Array, Array]:
    """Return the prompts as one (batch, seq) array, and each row's padding."""
    longest = max(map(len, prompts))
    rows = [[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
    return np.array(rows), np.array([longest - len(prompt) for prompt in prompts])


def generate(
    model: Llama, prompts: Sequence[Sequence[int]], max_tokens: int
) -> Iterator[Array]:
    """Yield each row's next greedy token. A row that has ended repeats its last."""
    tokens, padding = pad_left(prompts)
    cache = model.new_cache(padding, tokens.shape[1] + max_tokens)
    end = model.config["eos_token_id"]
    ended = np.zeros(len(prompts), bool)
    for _ in range(max_tokens):
        best = model.logits(model.forward(tokens, cache)[:, -1]).argmax(-1)
        best[ended] = end
        yield best
        tokens, ended = best[:, None], best == end
        if ended.all():
            return


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Chat with SmolLM2 in NumPy.")
    parser.add_argument("prompts", nargs="*", default=["Why is the sky blue?"])
    parser.add_argument("--max-tokens", type=int, default=100)
    options = parser.parse_args(argv)

    folder = download()
    model, tokenizer = Llama(folder), load_tokenizer(folder)
    prompts = [tokenizer.encode(CHAT.format(text)).ids for text in options.prompts]
    room = len(model.cos) - max(map(len, prompts))
    if not 0 < options.max_tokens <= room:
        parser.error(f"the model's context has room for {max(room, 0)} more tokens")

    # The first answer is streamed; the others are printed once they are complete.
    stream, steps = DecodeStream(skip_special_tokens=True), []
    print(f"> {options.prompts[0]}")
    for tokens in generate(model, prompts, options.max_tokens):
        print(stream.step(tokenizer, int(tokens[0])) or "", end="", flush=True)
        steps.append(tokens)
    print()
    for text, answer in zip(options.prompts[1:], np.array(steps).T[1:], strict=True):
        print(f"\n> {text}\n{tokenizer.decode(answer.tolist())}")


if __name__ == "__main__":
    main()
