"""The examples run, and the language model agrees with transformers."""

import os

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import LlamaForCausalLM

from examples import generate, pair_bias, retrieve, train

QUESTIONS = ["What is the capital of France? Answer in one short sentence.", "Hi!"]
STEPS = 6


@pytest.fixture(scope="module")
def folder():
    try:
        return generate.download()
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"{generate.MODEL} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def model(folder):
    return generate.Llama(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def expected(folder, tokenizer):
    """For each question alone: its prompt, greedy answer, and logits over both."""
    reference = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    found = []
    for question in QUESTIONS:
        prompt = tokenizer.encode(generate.CHAT.format(question)).ids
        with torch.no_grad():
            tokens = reference.generate(
                torch.tensor([prompt]), max_new_tokens=STEPS, do_sample=False
            )
            logits = reference(tokens).logits[0].numpy()
        found.append((prompt, tokens[0, len(prompt) :].tolist(), logits))
    return found


@pytest.mark.parametrize("rows", [[0], [0, 1]], ids=["single", "padded batch"])
def test_prefill_and_cached_decode_match_transformers(model, expected, rows):
    prompts, answers, logits = zip(*(expected[row] for row in rows), strict=True)
    tokens, padding = generate.pad_left(prompts)
    assert padding.any() == (len(rows) > 1)
    cache = model.new_cache(padding, tokens.shape[1] + STEPS)
    cache.keys[...] = cache.values[...] = np.nan
    hidden = [model.forward(tokens, cache)]
    hidden += [model.forward(step[:, None], cache) for step in np.array(answers).T]
    ours = model.logits(np.concatenate(hidden, axis=1))
    for row, skipped, wanted in zip(ours, padding, logits, strict=True):
        np.testing.assert_allclose(row[skipped:], wanted, rtol=0, atol=1e-3)


def test_greedy_tokens_match_transformers(model, expected):
    prompts, answers, _ = zip(*expected, strict=True)
    steps = list(generate.generate(model, prompts, STEPS))
    assert np.array(steps).T.tolist() == list(answers)


def test_the_script_prints_each_answer(tokenizer, expected, capsys):
    generate.main([*QUESTIONS, f"--max-tokens={STEPS}"])
    printed = capsys.readouterr().out
    for question, (_, answer, _) in zip(QUESTIONS, expected, strict=True):
        assert f"> {question}\n{tokenizer.decode(answer)}\n" in printed


def test_training_lowers_the_loss(capsys):
    train.main()
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[0] > 0.9 * np.log(train.VOCABULARY)
    assert losses[-1] < 0.1


def test_training_gradients_match_finite_differences():
    rng = np.random.default_rng(1)
    weights = {n: w.astype(np.float64) for n, w in train.initial_weights(rng).items()}
    tokens = rng.integers(train.VOCABULARY, size=(2, train.LENGTH))
    _, gradients = train.loss_and_gradients(weights, tokens)
    for name, weight in weights.items():
        step = 1e-6 * rng.standard_normal(weight.shape)
        above, below = (
            train.loss_and_gradients(weights | {name: moved}, tokens)[0]
            for moved in (weight + step, weight - step)
        )
        change = np.vdot(gradients[name], step)
        assert (above - below) / 2 == pytest.approx(change, rel=1e-5)


def test_the_pair_bias_finds_every_base_pair(tmp_path, monkeypatch):
    drawn, plot = [], pair_bias.plot
    monkeypatch.setattr(pair_bias, "plot", lambda *x: drawn.extend(x) or plot(*x))
    pair_bias.main([str(tmp_path / "weights.png")])
    assert (tmp_path / "weights.png").read_bytes().startswith(b"\x89PNG")
    (before, after), pairs = drawn, pair_bias.base_pairs()
    paired = np.zeros(after.shape, bool)
    paired[pairs, pairs[::-1]] = True
    assert paired.sum() == 2 * pair_bias.FOLD.count("(")
    assert before.max() < 0.1
    np.testing.assert_array_equal(after > 0.5, paired)


def test_retrieval_finds_the_planted_key_and_its_value():
    found = retrieve.retrieve(needle=131_000)
    assert found.best_key == 131_000
    assert np.abs(found.fetched - found.planted).max() < 1e-4


def test_the_retrieval_script_runs(capsys):
    retrieve.main()
    assert "the indexer's best is 77777" in capsys.readouterr().out
