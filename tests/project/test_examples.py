"""The examples run, and the language model agrees with transformers."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import LlamaForCausalLM

from benches.sections import perplexity
from examples import advection, generate, pair_bias, retrieve, serve, smollm, train
from examples.paged_cache import PAGE_SIZE, Request

QUESTIONS = ["What is the capital of France? Answer in one short sentence.", "Hi!"]
STEPS = 6


@pytest.fixture(scope="module")
def folder():
    try:
        return generate.download()
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"{smollm.MODEL} cannot be downloaded: {error}")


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


@pytest.fixture
def shallow(model):
    """Two layers are enough to tell whether the right keys were read, and are quick."""
    model = copy.copy(model)
    model.layers, model.config = 2, dict(model.config)
    return model


def new_server(model, pages, dtype="float32"):
    server = serve.Server(model, pages, dtype)
    cache = server.cache
    cache.k_scales[...] = cache.v_scales[...] = np.nan
    cache.keys[...] = cache.values[...] = np.nan if dtype == "float32" else 127
    return server


def draw(rng, count):
    return rng.integers(100, 10_000, count).tolist()


def assert_all_free(server):
    allocator = server.allocator
    assert sorted(allocator.free) == list(range(allocator.size))
    assert not any(
        [allocator.users, allocator.by_prefix, server.running, server.waiting]
    )


def assert_answered_as_alone(model, requests):
    for request in requests:
        assert request.answer == serve.answer_alone(model, request)


def test_served_tokens_match_generate_and_transformers(model, expected):
    """The last prompt joins two decoding steps, and shares a page with the first."""
    prompts, answers, _ = zip(*expected, expected[0], strict=True)
    server, requests = new_server(model, 4), [Request(x, STEPS) for x in prompts]
    ended = server.serve(requests)
    assert next(ended) is requests[0]
    assert len(server.running) == 2  # Unshared, the three would need five pages.
    assert list(ended) == requests[1:]
    assert [request.answer for request in requests] == list(answers)
    assert_all_free(server)


def test_a_prefix_is_shared_and_freed_with_its_last_user(shallow, rng):
    one, two, other = (draw(rng, PAGE_SIZE) for _ in range(3))
    requests = first, second, whole, unlike = [
        Request([*one, *two, 7], 2),
        Request([*one, *two, 8, 9], 4),
        Request(one + two, 3),  # Its last page must be run, so it is its own.
        Request([*other, *two, 7], 3),  # The same tokens after others have other keys.
    ]
    server = new_server(shallow, 9)
    for request in requests:
        server.submit(request)
    server.step()
    a, b, own = first.pages
    assert second.pages[:2] == [a, b]
    assert whole.pages[0] == a
    users = server.allocator.users
    assert {page: n for page, n in users.items() if n > 1} == {a: 3, b: 2}
    assert server.step() == [first]
    assert server.allocator.free == [own]
    assert server.step() == [whole, unlike]
    assert not {a, b} & {*server.allocator.free}
    assert server.step() == [second]
    assert_all_free(server)
    assert_answered_as_alone(shallow, requests)


def test_requests_wait_in_order_while_the_pool_is_full(shallow, rng):
    # The first crosses into a new page, and the second exactly fills the pool.
    sizes = (PAGE_SIZE - 1, 4), (3 * PAGE_SIZE - 1, 2), (3, 1)
    requests = [Request(draw(rng, length), count) for length, count in sizes]
    server = new_server(shallow, 3)
    waiting = [(x, len(server.waiting)) for x in server.serve(requests)]
    assert waiting == list(zip(requests, [2, 1, 0], strict=True))
    assert server.step() == []
    assert_all_free(server)
    assert_answered_as_alone(shallow, requests)


def test_a_request_leaves_at_the_end_token(shallow, rng):
    request, server = Request(draw(rng, 5), 20), new_server(shallow, 2)
    (end,) = serve.answer_alone(shallow, Request(request.prompt, 1))
    shallow.config["eos_token_id"] = end
    assert list(server.serve([request])) == [request]
    assert request.answer == [end]
    assert_all_free(server)


@pytest.mark.parametrize(
    ("length", "max_tokens", "message"),
    [
        (30, 4, "need 3 pages of 16 tokens, but the whole pool has 2"),
        (8190, 3, "exceed the context of 8192"),
        (0, 1, "needs a prompt"),
        (1, 0, "max_tokens of at least 1"),
    ],
)
def test_a_request_that_can_never_run_is_refused(shallow, length, max_tokens, message):
    server = new_server(shallow, 2)
    with pytest.raises(ValueError, match=message):
        server.submit(Request([5] * length, max_tokens))
    assert_all_free(server)


def test_the_serving_script_prints_answers_and_speeds(
    model, tokenizer, expected, capsys, monkeypatch
):
    servers, server_type = [], serve.Server
    monkeypatch.setattr(serve, "Llama", lambda _: model)
    monkeypatch.setattr(
        serve, "Server", lambda *x: servers.append(server_type(*x)) or servers[-1]
    )
    serve.main([*QUESTIONS, "--max-tokens=2", "--int8"])
    printed = capsys.readouterr().out
    for question, (_, answer, _) in zip(QUESTIONS, expected, strict=True):
        assert f"> {question}\n{tokenizer.decode(answer[:2])}\n" in printed
    assert "Served together: 4 tokens" in printed
    assert "One at a time: 4 tokens" in printed
    assert servers[0].cache.keys.dtype == np.int8
    assert_all_free(servers[0])

    with pytest.raises(SystemExit):
        serve.main(["--pages=2"])
    assert "but the whole pool has 2" in capsys.readouterr().err


def test_perplexity_is_that_of_the_plain_model_and_8_bits_move_it(shallow, expected):
    tokens = expected[0][0]
    cache = shallow.new_cache(np.zeros(1, int), len(tokens))
    logits = shallow.logits(shallow.forward(np.array([tokens[:-1]]), cache))[0]
    loss = torch.nn.functional.cross_entropy(*map(torch.tensor, (logits, tokens[1:])))
    exact, int8, float8 = perplexity.compare(shallow, [tokens]).values()
    assert exact == pytest.approx([loss.item(), 0, 1], rel=1e-5)
    assert 0 < int8[1] < float8[1] < 0.1


@pytest.mark.parametrize("script", [generate, serve])
def test_a_script_finds_its_modules_from_any_folder(script, tmp_path):
    command = sys.executable, script.__file__, "--help"
    variables = os.environ | {"PYTHONPATH": ""}
    assert b"--max-tokens" in subprocess.check_output(
        command, cwd=tmp_path, env=variables
    )


def test_training_lowers_the_loss(capsys):
    train.main()
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[0] > 0.9 * np.log(train.VOCABULARY)
    assert losses[-1] < 0.1


def test_training_gradients_match_finite_differences():
    rng = np.random.default_rng(1)
    weights = {n: w.astype(np.float64) for n, w in train.initial_weights(rng).items()}
    tokens = rng.integers(train.VOCABULARY, size=(2, train.LENGTH))
    assert_gradients_match(lambda x: train.loss_and_gradients(x, tokens), weights, rng)


def assert_gradients_match(loss_and_gradients, weights, rng):
    _, gradients = loss_and_gradients(weights)
    for name, weight in weights.items():
        step = 1e-6 * rng.standard_normal(weight.shape)
        above, below = (
            loss_and_gradients(weights | {name: moved})[0]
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


def test_the_grid_model_learns_the_wind_and_the_slopes(tmp_path, monkeypatch):
    drawn, plot = [], advection.plot
    monkeypatch.setattr(advection, "plot", lambda *x: drawn.extend(x) or plot(*x))
    advection.main([str(tmp_path / "tracer.png")])
    assert (tmp_path / "tracer.png").read_bytes().startswith(b"\x89PNG")
    bias, losses, (terrain, start, truth, guess) = drawn
    assert losses[-1] < losses[0] / 50
    shares = np.exp(bias) / np.exp(bias).sum()
    upwind = np.mgrid[-3:4, -3:4].reshape(2, -1) @ shares
    np.testing.assert_allclose(-upwind, advection.WIND, atol=0.1)
    on_the_flat = start
    for _ in range(advection.FORECAST_STEPS):
        on_the_flat = advection.simulate(on_the_flat, 0 * terrain)
    assert np.linalg.norm(guess - truth) < np.linalg.norm(on_the_flat - truth) / 2


def test_the_grid_models_gradients_match_finite_differences(rng):
    weights = {n: np.float64(5 * w) for n, w in advection.initial_weights(rng).items()}
    fields = [np.float64(advection.random_field(rng, cells)) for cells in (1, 4)]
    assert_gradients_match(
        lambda x: advection.loss_and_gradients(x, *fields), weights, rng
    )


def test_retrieval_finds_the_planted_key_and_its_value():
    found = retrieve.retrieve(needle=131_000)
    assert found.best_key == 131_000
    assert np.abs(found.fetched - found.planted).max() < 1e-4


def test_the_retrieval_script_runs(capsys):
    retrieve.main()
    assert "the indexer's best is 77777" in capsys.readouterr().out
