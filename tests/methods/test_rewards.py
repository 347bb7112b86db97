import asyncio
import json
import shutil
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

import ccdd
from ccdd.callbacks.rewards import precision
from ccdd.commands.main import main
from ccdd.common.history import read_history
from ccdd.diffusion.clean import CleanBatch
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.settings import RewardOptions
from ccdd.methods.jumps import JumpOptions
from ccdd.methods.paths import choice_nats, is_exact_in_passes, nats_in_passes, template_of
from ccdd.methods.rewards import Rewards, advantages_of
from ccdd.sampling.settings import Sampler
from results.make import has_ended
from tests.diffusion.test_jumps import calibrated
from tests.support.blocks import texts_of
from tests.support.models import (
    ENTROPY,
    TEXTS,
    ExactDenoiser,
    blank,
    last_step,
    make_method,
    random_backbone,
    source_batch,
)
from tests.support.runs import assert_same_state, evaluate, launch, refusal, stored, train

SEEN = []
QUICK = ("batch_size=8", "rewards.group=4", "rewards.critic_head_start=1", "ema=0.5", "optimizer.decay=constant")
QUICK += ("validation.limit=4", "validation.samples=0", "trainer.accelerator=cpu", "trainer.peak_tflops=1")


@ccdd.register("reward", "noted")
def noted(prompts, completions, **columns):
    SEEN.append((prompts, columns))
    return [float(len(text)) for text in completions]


@ccdd.register("reward", "broken")
def broken(prompts, completions, **columns):
    return [float("nan")] * len(prompts)


def post_train(folder, checkpoint, *options):
    return ["train", f"checkpoint={checkpoint}", f"output_dir={folder}", *QUICK, "max_steps=3", *options]


def all_texts():
    texts = texts_of(3)
    return CleanBatch(texts, torch.ones_like(texts, dtype=torch.bool)), Noise(
        torch.zeros(len(texts), dtype=torch.long), ()
    )


@pytest.mark.parametrize("passes", [1, 2, 3])
@pytest.mark.parametrize("kind", ["mdlm", "mdit", "jumps", "blocks"])
def test_the_probabilities_in_so_many_passes_sum_to_one(kind, passes):
    size = 2 if kind == "blocks" else None
    network = (
        calibrated() if kind == "jumps" else random_backbone("mdit" if kind == "mdit" else "mdlm", block_length=size)
    )
    method = make_method(
        "mask",
        "mdit" if network.latent_dim else "mdlm",
        JumpOptions(p_drop=0.15, p_prompt=0) if kind == "jumps" else None,
        size,
    )
    with torch.no_grad():
        nats = nats_in_passes(method, network, all_texts()[0], Sampler(passes), all_texts()[1], draws=3)
    assert (-nats).exp().sum().item() == pytest.approx(1, abs=1e-5)


def test_a_perfect_model_has_the_entropy_in_a_pass_for_each_token_and_the_marginals_in_one():
    method, clean, noise = make_method(name="mdlm"), source_batch(8), Noise(torch.arange(8), ())
    one, three = (nats_in_passes(method, ExactDenoiser(method), clean, Sampler(n), noise, 1).mean() for n in (1, 3))
    marginals = (clean.tokens[:, None] == clean.tokens).double().mean(1)
    assert (one.item(), three.item()) == pytest.approx((-marginals.log().sum(1).mean().item(), ENTROPY), abs=1e-5)


@pytest.mark.parametrize("block_length", [None, 2])
@pytest.mark.parametrize("passes", [1, 2, 3])
def test_a_filled_rows_probability_is_the_samplers_or_is_called_a_bound(passes, block_length):
    """Two tokens end a text, and what follows the first of them is never shown."""
    network, ends = random_backbone("mdlm", block_length=block_length), (3, 4)
    method, (texts, noise) = make_method(name="mdlm", block_length=block_length), all_texts()

    def filled(tokens):
        return tokens.masked_fill((tokens >= 3).cumsum(1) > 0, 3)

    with torch.no_grad():
        paths = (-nats_in_passes(method, network, texts, Sampler(passes), noise, 1)).exp()
        rows = texts._replace(tokens=filled(texts.tokens))
        found = (-nats_in_passes(method, network, rows, Sampler(passes), noise, 1, ends)).exp()
    true = (rows.tokens[:, None] == rows.tokens).all(-1).double() @ paths
    drawn = filled(last_step(network, method, blank(2000), steps=passes, reveal="spread").tokens)
    assert ((rows.tokens[:, None] == drawn).all(-1).double().mean(1) - true).abs().max() < 0.04
    assert (found <= true + 1e-6).all()
    assert torch.allclose(found, true, atol=1e-6) == is_exact_in_passes(method, passes, 3, fills_rows=True)


def test_equal_rewards_and_missing_ones_have_no_advantage_and_small_differences_do():
    def advantages(*rewards):
        return advantages_of(torch.tensor([rewards], dtype=torch.float64))[0].tolist()

    for size in range(2, 12):
        assert {*advantages(*[0.3] * size), *advantages(*[1e6 / 3] * size), *advantages(0.1 + 0.2, *[0.3] * size)} == {
            0
        }
    assert advantages(1, torch.nan, 3, 2) == pytest.approx([-1, 0, 1, 0], abs=1e-5)
    assert advantages(torch.nan, torch.nan) == advantages(torch.nan, 5) == [0, 0]
    low, high = advantages(1000, 1000 + 1e-6)
    assert low == pytest.approx(-high) and high > 0.1


def test_a_group_that_the_critic_rejects_whole_has_almost_no_advantage():
    rejected, mixed = advantages_of(torch.tensor([[1e-4, 3e-4, 2e-4], [0.1, 0.9, 0.5]]), floor=0.05)
    assert rejected.tolist() == pytest.approx([-1 / 501, 1 / 501, 0], abs=1e-5)
    assert mixed.tolist() == pytest.approx([-8 / 9, 8 / 9, 0], abs=1e-5)


def test_the_critic_does_not_read_what_follows_a_texts_end():
    network, method, seen = random_backbone("mdlm"), make_method(name="mdlm"), []
    end, other = TEXTS.unique()[:2].tolist()
    rewards = Rewards(method, network, Sampler(2), RewardOptions(["critic"]), ends=[end])
    rewards.critic.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    tokens = torch.tensor([[end, other, end, other, other]] * 8)  # the first position is a prompt
    rewards.loss(network, CleanBatch(tokens, (torch.arange(5) > 0).expand(8, 5)), Noise(torch.arange(8), ()))
    real, sampled = seen
    assert real[0].tolist() == [end, other, end, end, end]
    ended = (sampled[:, 1:] == end).cumsum(1) > 0
    assert ended[:, :-1].any() and not ended.all() and (sampled[:, 1:][ended] == end).all()


def test_precision_pays_for_known_ngrams_and_not_for_repeating_them():
    reference = [[1, 2, 3, 1, 1], [4, 5]]
    assert precision([[1, 2, 3], [4, 5]], reference, 2) == 1
    assert precision([[1, 2, 4], [1, 4, 5]], reference, 2) == 1 / 2
    assert precision([[1, 2, 3], [1, 2, 3]], reference, 2) == 1 / 2
    assert precision([[1, 1, 1, 1, 1], [1]], reference, 2) == 1 / 8


def test_a_causal_models_gradient_is_that_of_its_likelihood():
    network, method, written = random_backbone("mdlm", kind="ar"), make_method(name="ar"), []
    scores, rewards = (
        torch.arange(4.0),
        Rewards(method, network, Sampler(), RewardOptions(["noted"], kl=0.1, ordinary=0)),
    )
    rewards.judge = lambda prompts, tokens: written.append(tokens) or scores
    batch = CleanBatch(torch.zeros(4, 5, dtype=torch.long), (torch.arange(5) > 1).expand(4, 5))
    losses = rewards.loss(network, batch._replace(backward=torch.Tensor.backward), Noise(torch.arange(4), ()))
    nats = method.likelihood(network, batch._replace(tokens=written[0]), None)["ppl_bound"]
    (exact,) = torch.autograd.grad((nats * (scores - 1.5) / scores.std()).sum(), network.embedding.weight)
    torch.testing.assert_close(network.embedding.weight.grad, exact, rtol=1e-3, atol=1e-5)
    assert losses.terms["distance"].value == pytest.approx(0, abs=1e-4)


def test_the_gradient_is_that_of_the_expected_reward_whatever_the_stored_temperature():
    network, method = random_backbone("mdlm"), make_method(name="mdlm")
    sampler = Sampler(2, reveal="spread", temperature=0.0)

    def judge(prompts, tokens):
        return (tokens[:, 0] == tokens[:, 1]).float() + (tokens[:, 2] == TEXTS[0, 2])

    (texts, noise), rows = all_texts(), 3000
    chances = (-nats_in_passes(method, network, texts, sampler, noise, 1)).exp()
    (exact,) = torch.autograd.grad(-(chances * judge(None, texts.tokens)).sum(), network.head.weight)
    rewards = Rewards(method, network, sampler, RewardOptions(["noted"], group=rows, ordinary=0))
    rewards.judge, batch = (
        judge,
        CleanBatch(torch.zeros(rows, 3, dtype=torch.long), torch.ones(rows, 3, dtype=torch.bool)),
    )
    early = []
    batch = batch._replace(backward=lambda loss: early.append(loss.backward()))  # it fails if two passes share a graph
    rewards.loss(network, batch, Noise(torch.arange(rows), ())).total(1, 1).backward()
    assert len(early) == 2 and torch.cosine_similarity(exact.flatten(), network.head.weight.grad.flatten(), 0) > 0.98


def test_a_group_shares_its_first_pass_and_one_without_an_advantage_is_not_followed():
    network, method, rows = calibrated(), make_method("mask", "mdit", JumpOptions(p_drop=0.15, p_prompt=0)), 12
    sampler, index, sizes, written = Sampler(2, reveal="spread"), torch.arange(rows), [], []
    scores = torch.tensor([1.0, 0, 0, 0, 1, 1, 1, 1, 0, 1, 1, 0])
    rewards = Rewards(method, network, sampler, RewardOptions(["noted"], group=4, ordinary=0))
    rewards.judge = lambda prompts, tokens: written.append(tokens) or scores
    batch = CleanBatch(torch.zeros(rows, 3, dtype=torch.long), torch.ones(rows, 3, dtype=torch.bool))
    hook = network.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0].tokens)))
    losses = rewards.loss(network, batch, Noise(index, ()))
    losses.total(1, 1).backward()
    hook.remove()
    assert sizes == [3, 12, 2, 8]
    assert losses.passes * rows == pytest.approx((3 + 12) / 3 + (3 + 3) / 3 + 2 + 8)  # drawn, measured, followed

    groups = scores.view(3, 4)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).flatten()
    alone = [CleanBatch(tokens[None], batch.scored[:1]) for tokens in written[0]]
    templates = [replace(template_of(method, network, row, sampler), target=row.tokens) for row in alone]
    paths = [method.sample(network, one, Noise(index[[row // 4 * 4]], ())) for row, one in enumerate(templates)]
    nats = torch.stack([sum(choice_nats(network.head, state.choice).sum() for state in path) for path in paths])
    (exact,) = torch.autograd.grad((advantages * nats).sum(), network.head.weight)
    torch.testing.assert_close(network.head.weight.grad, exact, rtol=1e-3, atol=1e-5)


def test_the_ordinary_loss_of_one_row_stands_for_its_group():
    network, method = random_backbone("mdlm").eval(), make_method(name="mdlm")
    rewards = Rewards(method, network, Sampler(2, reveal="spread"), RewardOptions(["noted"], group=3, ordinary=0.5))
    tokens = texts_of(3)[:12]
    scored = torch.ones_like(tokens, dtype=torch.bool)
    found = rewards.loss(network, CleanBatch(tokens, scored, step_rows=12), Noise(torch.arange(12), ()))
    alone = method.loss(network, CleanBatch(tokens[::3], scored[::3], step_rows=4), Noise(torch.arange(4), ()))
    assert found.terms["token_loss"].weight == 0.5
    torch.testing.assert_close(found.terms["token_loss"].mean(36, 36), alone.terms["token_loss"].mean(12, 12))


@pytest.mark.parametrize(
    "base",
    [
        "model=mdlm sampler.reveal=confidence",
        "model=ar",
        "model=moedit objective=jumps",
        "model=mmdit objective=rollout sampler.guidance=1.5",
        "model=mdit block_length=8 lora.rank=2 checkpoint={llama}",
    ],
)
def test_post_training_moves_the_model_resumes_exactly_and_is_still_that_model(base, llama, tmp_path):
    start = train(tmp_path / "start", *base.format(llama=llama).split(), "max_steps=2")
    options = ("reward=[critic,noted]", "rewards.kl=0.1", "rewards.ordinary=0.5", "milestone_every=2")
    whole = tmp_path / "whole"
    assert main(post_train(whole, start, *options)) == 0
    (tmp_path / "resumed/checkpoints").mkdir(parents=True)
    shutil.copy(whole / "checkpoints/step-0000002.ckpt", tmp_path / "resumed/checkpoints/last.ckpt")
    assert main(post_train(tmp_path / "resumed", start, *options)) == 0
    assert_same_state(whole, tmp_path / "resumed")
    figures = read_history(whole)[3]
    assert figures["train/distance"] != 0 and {"train/reward", "train/variety", "val/merit"} <= figures.keys()
    assert ccdd.load(whole).spec.method_state() == ccdd.load(start).spec.method_state()


def test_two_devices_equal_one(trained, tmp_path):
    options = (f"checkpoint={trained}", "reward=critic", *QUICK, "max_steps=3", "optimizer.eps=1e-4")
    assert launch(tmp_path / "two", *options, ranks=2) == [0, 0]
    assert_same_state(train(tmp_path / "one", *options), tmp_path / "two", rtol=1e-2, atol=1e-4)


def test_a_function_gets_the_files_columns_and_the_answer_reward_rises(tmp_path):
    rows = [{"q": f"n{number}", "a": "7", "level": number} for number in range(30)]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = ("data=text", f"data.train={path}", "data.prompt_column=q", "data.response_column=a", "tokenizer.name=chars")
    start = train(tmp_path / "start", *data, "model=mdlm", "seq_len=6", "max_steps=1", "data.holdout=8")
    options = ("reward=[answer,noted]", "rewards.weights=[1,0]", "batch_size=32", "max_steps=20", "log_every=5")
    assert main(post_train(tmp_path / "run", start, *options, "optimizer.lr=0.02")) == 0
    (prompts, columns), history = SEEN[-1], read_history(tmp_path / "run")
    assert prompts == [f"n{level}" for level in columns["level"]] and set(columns["reference"]) == {"7"}
    assert history[20]["train/reward"] > history[5]["train/reward"] + 0.2


@ccdd.register("reward", "for_trl")
async def for_trl(prompts, completions, completion_ids, solution, trainer_state, log_metric, log_extra, **others):
    await asyncio.sleep(0)
    SEEN.append((trainer_state.global_step, prompts, completions, completion_ids, solution, others["reference"]))
    log_metric("step", trainer_state.global_step)
    log_extra("solution", solution)
    return [None if number % 3 == 0 else len(ids) for number, ids in zip(solution, completion_ids, strict=True)]


def jsonl_options(path, records, *options):
    path.write_text("".join((record if isinstance(record, str) else json.dumps(record)) + "\n" for record in records))
    return ("data=text", f"data.train={path}", "data.holdout=8", "model=mdlm", "max_steps=1", *options)


PAIRS = ("data.prompt_column=q", "data.response_column=a", "tokenizer.name=chars", "seq_len=8")


@pytest.mark.parametrize("form", ["pairs", "alpaca", "messages"])
def test_a_function_for_trl_gets_its_own_rows_columns_and_chats_as_messages(form, llama, tmp_path):
    def record(number):
        ask, reply = f"q{number % 4}", str(number)  # rows share their prompts
        turns = [{"role": "user", "content": ask}, {"role": "assistant", "content": reply}]
        forms = {"pairs": {"q": ask, "a": reply}, "alpaca": {"instruction": ask, "output": reply}}
        return forms.get(form, {"messages": turns}) | {"solution": number}

    records = [*map(record, range(10)), '{"broken', *map(record, range(10, 200))]
    options = PAIRS if form == "pairs" else (f"tokenizer.name={llama}", "seq_len=48")
    start = train(tmp_path / "start", *jsonl_options(tmp_path / "a.jsonl", records, "data.bad_records=skip", *options))
    SEEN.clear()
    assert main(post_train(tmp_path / "run", start, "reward=for_trl", "log_every=1", "micro_batch_size=4")) == 0
    assert {step for step, *_ in SEEN} == {0, 1, 2, 3} and read_history(tmp_path / "run")[3]["rewards/step"] == 2
    tokenizer = ccdd.load(start).spec.tokenizer
    for prompt, completion, ids, solution, reference in (row for _, *call in SEEN for row in zip(*call, strict=True)):
        ask, text = f"q{solution % 4}", tokenizer.decode([token for token in ids if token not in tokenizer.ends])
        chat = [{"role": "user", "content": ask}], [{"role": "assistant", "content": text}]
        assert (prompt, completion) == ((ask, text) if form == "pairs" else chat) and reference == str(solution)
        assert not set(ids[:-1]) & set(tokenizer.ends)
    assert form == "pairs" or tokenizer.chat.end != tokenizer.eos_id


@ccdd.register("reward", "brevity")
def brevity(completions):
    return [-len(text) for text in completions]


def test_a_collapse_of_the_replies_stops_the_run_and_its_folder_stands_for_the_best_model(tmp_path, capsys):
    records = [{"q": str(number), "a": str(number * 37)} for number in range(10, 90)]
    start, run = train(tmp_path / "start", *jsonl_options(tmp_path / "a.jsonl", records, *PAIRS)), tmp_path / "run"
    options = (
        "reward=brevity",
        "optimizer.lr=0.03",
        "batch_size=32",
        "max_steps=99",
        "validate_every=15",
        "log_every=1",
    )
    message = refusal(capsys, post_train(run, start, *options, "validation.limit=8", "ema=null"))
    assert "add allow_changes=true" in refusal(
        capsys, post_train(run, start, *options, "validation.limit=8", "ema=null")
    )
    assert "collapsed" in message and str(run / "checkpoints/best.ckpt") in message
    assert has_ended(run) and has_ended(start) and not has_ended(tmp_path)
    history = read_history(run)
    end = max(history)
    assert end < 99 and history[0]["val/variety"] > 0.5 and history[end]["val/merit"] > history[0]["val/merit"]
    assert history[end]["val/variety"] == 1 / 8 and history[end]["train/variety"] < 0.1
    assert ccdd.load(run).step == stored(run, "best")["global_step"] < end
    assert ccdd.load(run / "checkpoints/last.ckpt").step == end
    refusal(capsys, post_train(run, start, *options, "validation.limit=8", "ema=null", "allow_changes=true"))
    assert max(read_history(run)) == end + 15  # it trained on, until the next validation


@pytest.mark.parametrize(("merits", "best"), [((0.4, 0.8, 0.65, 0.55), 2), ((0.4, 0.3, 0.39, 0.2), 0)])
def test_under_a_critic_the_best_step_is_the_last_that_keeps_half_the_largest_gain(
    merits, best, trained, tmp_path, monkeypatch
):
    scores = iter(merits)
    monkeypatch.setattr("ccdd.callbacks.rewards.precision", lambda *_: next(scores))
    assert main(post_train(tmp_path, trained, "reward=critic", "validate_every=1")) == 0
    assert ccdd.load(tmp_path / "checkpoints/best.ckpt").step == best


class DeadLogger(CSVLogger):
    def log_metrics(self, *_, **__):
        raise ConnectionResetError("its service has gone")

    finalize = save = log_metrics


def test_a_logger_that_fails_costs_no_step(tmp_path, capsys):
    train(tmp_path / "run", f"+logger._target_={__name__}.DeadLogger", f"+logger.save_dir={tmp_path}", "log_every=1")
    assert stored(tmp_path / "run")["global_step"] == 6 and capsys.readouterr().err.count("log_metrics has failed") == 1


def test_puzzles_are_rewarded_by_their_rules_and_picked_by_held_out_accuracy(tmp_path):
    data = ("data=countdown3", "data.spelling=fixed", "data.train_size=40", "data.valid_size=4", "data.test_size=4")
    assert main(post_train(tmp_path / "run", train(tmp_path / "start", *data, "max_steps=1"), "reward=puzzle")) == 0
    assert stored(tmp_path / "run")["callbacks"]["Checkpoints"]["monitor"] == "accuracy"


def test_a_failing_reward_names_its_sample_and_the_run_is_saved_unharmed(trained, tmp_path, capsys):
    message = refusal(capsys, post_train(tmp_path, trained, "reward=broken"))
    assert "The reward broken failed on the sample" in message and "Step 1 is saved" in message
    assert ccdd.load(tmp_path, weights="raw").weights_key == ccdd.load(trained).weights_key


def test_the_perplexity_task_reports_each_number_of_passes(trained, tmp_path):
    found = evaluate(trained, tmp_path, "task.passes=[1,4]", "task.draws=2")
    assert list(found["ppl_in_passes"]) == ["1", "4"] and min(found["ppl_in_passes"].values()) > found["ppl_true"]
