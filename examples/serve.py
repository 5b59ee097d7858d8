"""Serve SmolLM2-135M-Instruct to many requests at once, with continuous batching.

    pip install '.[examples]'
    python examples/serve.py --int8

A request arrives at every step. Each step runs new prompts and decoding tokens
together, with one call of attention for each layer. The same requests are then answered
one at a time by generate.py, for comparison.
"""

import argparse
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

if not __package__:  # A script's path has only its own folder.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from examples.generate import Llama, generate
from examples.paged_cache import PAGE_SIZE, Allocator, PagedCache, Request
from examples.smollm import CHAT, Model, download, load_tokenizer

PREFIX = (
    "You write for a children's encyclopedia. Use plain words and short sentences, "
    "keep to facts, and write no more than one paragraph. Today's entry is about "
)
TOPICS = (
    "rivers, the Moon, bees, volcanoes, bread, whales, rainbows, trains, deserts, "
    "chess, owls, glass, snow, violins, bridges, tea"
)
PROMPTS = [f"{PREFIX}{topic}." for topic in TOPICS.split(", ")]


class Server:
    def __init__(self, model: Model, pages: int, dtype: str = "float32") -> None:
        self.model = model
        self.allocator, self.cache = Allocator(pages), PagedCache(model, pages, dtype)
        self.waiting = deque[Request]()
        self.running: list[Request] = []

    def check(self, request: Request) -> None:
        """Refuse a request that no amount of waiting would help."""
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs a prompt, and max_tokens of at least 1")
        asked = (
            f"a prompt of {len(request.prompt)} tokens and {request.max_tokens} more"
        )
        if len(request.prompt) + request.max_tokens > len(self.model.cos):
            raise ValueError(f"{asked} exceed the context of {len(self.model.cos)}")
        if request.pages_needed > self.allocator.size:
            raise ValueError(
                f"{asked} need {request.pages_needed} pages of {PAGE_SIZE} tokens, "
                f"but the whole pool has {self.allocator.size}"
            )

    def submit(self, request: Request) -> None:
        self.check(request)
        self.waiting.append(request)

    def step(self) -> list[Request]:
        """Give a token to every request that has pages, and return those that end."""
        # No one passes the head of the queue, or a large request might wait for ever.
        while self.waiting and self.allocator.reserve(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        if not self.running:
            return []
        last = np.stack([hidden[-1] for hidden in self.cache.forward(self.running)])
        tokens = self.model.logits(last).argmax(-1).tolist()
        end, ended = self.model.config["eos_token_id"], []
        for request, token in zip(self.running, tokens, strict=True):
            request.answer.append(token)
            if token == end or len(request.answer) == request.max_tokens:
                self.allocator.release(request)
                ended.append(request)
        self.running = [request for request in self.running if request.pages]
        return ended

    def serve(self, arrivals: Iterable[Request]) -> Iterator[Request]:
        """Take one new request at each step, and yield each as it ends."""
        for request in arrivals:
            self.submit(request)
            yield from self.step()
        while self.waiting or self.running:
            yield from self.step()


def answer_alone(model: Llama, request: Request) -> list[int]:
    return [
        int(row[0]) for row in generate(model, [request.prompt], request.max_tokens)
    ]


def report(name: str, answers: Sequence[Sequence[int]], since: float) -> None:
    tokens, seconds = sum(map(len, answers)), time.perf_counter() - since
    print(
        f"{name}: {tokens} tokens in {seconds:.1f} s, {tokens / seconds:.0f} a second"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Serve SmolLM2 in NumPy.")
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--pages", type=int, default=128, help="the size of the pool")
    parser.add_argument("--int8", action="store_true", help="keep the cache in 8 bits")
    options = parser.parse_args(argv)

    folder = download()
    model, tokenizer = Llama(folder), load_tokenizer(folder)
    prompts = [tokenizer.encode(CHAT.format(text)).ids for text in options.prompts]
    requests = [Request(prompt, options.max_tokens) for prompt in prompts]
    try:
        server = Server(model, options.pages, "int8" if options.int8 else "float32")
        for request in requests:
            server.check(request)
    except ValueError as error:
        parser.error(str(error))

    # First calls compile their kernels, which the timings leave out.
    (warm_up,) = server.serve([Request(prompts[0], min(2, options.max_tokens))])
    answer_alone(model, warm_up)

    began = time.perf_counter()
    for request in server.serve(requests):
        text = options.prompts[prompts.index(request.prompt)]
        print(f"> {text}\n{tokenizer.decode(request.answer)}\n", flush=True)
    report("Served together", [request.answer for request in requests], began)

    began = time.perf_counter()
    alone = [answer_alone(model, request) for request in requests]
    report("One at a time", alone, began)
    same = sum(r.answer == answer for r, answer in zip(requests, alone, strict=True))
    print(f"{same} of {len(requests)} answers are the same both ways.")


if __name__ == "__main__":
    main()
