import json
import shutil
from dataclasses import replace

import pytest
import torch

import ccdd
from ccdd.commands.main import main
from ccdd.common.history import read_history
from ccdd.diffusion.clean import Clean
from ccdd.diffusion.noise import Noise
from ccdd.diffusion.settings import RewardOptions
from ccdd.methods.jumps import Jumps
from ccdd.methods.paths import nats_in_passes, pass_nats, template_of
from ccdd.methods.rewards import Rewards
from ccdd.sampling.settings import Sampler
from tests.diffusion.test_jumps import calibrated
from tests.support.blocks import texts_of
from tests.support.models import ENTROPY, TEXTS, ExactDenoiser, make_method, random_backbone, source_batch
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
    return Clean(texts, torch.ones_like(texts, dtype=torch.bool)), Noise(torch.zeros(len(texts), dtype=torch.long), ())


@pytest.mark.parametrize("passes", [1, 2, 3])
@pytest.mark.parametrize("kind", ["mdlm", "mdit", "jumps", "blocks"])
def test_the_probabilities_in_so_many_passes_sum_to_one(kind, passes):
    size = 2 if kind == "blocks" else None
    network = (
        calibrated() if kind == "jumps" else random_backbone("mdit" if kind == "mdit" else "mdlm", block_length=size)
    )
    method = make_method("mask", "mdit" if network.latent_dim else "mdlm", Jumps() if kind == "jumps" else None, size)
    with torch.no_grad():
        nats = nats_in_passes(method, network, all_texts()[0], Sampler(passes), all_texts()[1], draws=3)
    assert (-nats).exp().sum().item() == pytest.approx(1, abs=1e-5)


def test_a_perfect_model_has_the_entropy_in_a_pass_for_each_token_and_the_marginals_in_one():
    method, clean, noise = make_method(name="mdlm"), source_batch(8), Noise(torch.arange(8), ())
    one, three = (nats_in_passes(method, ExactDenoiser(method), clean, Sampler(n), noise, 1).mean() for n in (1, 3))
    marginals = (clean.tokens[:, None] == clean.tokens).double().mean(1)
    assert (one.item(), three.item()) == pytest.approx((-marginals.log().sum(1).mean().item(), ENTROPY), abs=1e-5)


def test_the_gradient_is_that_of_the_expected_reward_whatever_the_stored_temperature():
    network, method = random_backbone("mdlm"), make_method(name="mdlm")
    sampler = Sampler(2, reveal="spread", temperature=0.0)

    def judge(prompts, tokens):
        return (tokens[:, 0] == tokens[:, 1]).float() + (tokens[:, 2] == TEXTS[0, 2])

    (texts, noise), rows = all_texts(), 3000
    chances = (-nats_in_passes(method, network, texts, sampler, noise, 1)).exp()
    (exact,) = torch.autograd.grad(-(chances * judge(None, texts.tokens)).sum(), network.head.weight)
    rewards = Rewards(method, network, sampler, RewardOptions(["noted"], group=rows))
    rewards.judge, batch = judge, Clean(torch.zeros(rows, 3, dtype=torch.long), torch.ones(rows, 3, dtype=torch.bool))
    parts = 0
    for losses in rewards.losses(network, batch, Noise(torch.arange(rows), ()), step=0):
        losses.total(rows, rows).backward()  # it would fail if a pass's graph reached into the one before
        parts += 1
    assert parts == 3 and torch.cosine_similarity(exact.flatten(), network.head.weight.grad.flatten(), 0) > 0.98


def test_a_group_shares_its_first_pass_and_one_without_an_advantage_is_not_followed():
    network, method, rows = calibrated(), make_method("mask", "mdit", Jumps()), 12
    sampler, index, sizes, written = Sampler(2, reveal="spread"), torch.arange(rows), [], []
    scores = torch.tensor([1.0, 0, 0, 0, 1, 1, 1, 1, 0, 1, 1, 0])
    rewards = Rewards(method, network, sampler, RewardOptions(["noted"], group=4))
    rewards.judge = lambda prompts, tokens: written.append(tokens) or scores
    batch = Clean(torch.zeros(rows, 3, dtype=torch.long), torch.ones(rows, 3, dtype=torch.bool))
    hook = network.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0].tokens)))
    passes = 0
    for losses in rewards.losses(network, batch, Noise(index, ()), step=0):
        losses.total(1, 1).backward()
        passes += losses.passes
    hook.remove()
    assert sizes == [3, 12, 2, 8]
    assert passes * rows == pytest.approx((3 + 12) / 3 + (3 + 3) / 3 + 2 + 8)  # drawn, measured, followed

    groups = scores.view(3, 4)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)).flatten()
    alone = [Clean(tokens[None], batch.scored[:1]) for tokens in written[0]]
    templates = [replace(template_of(method, network, row, sampler), target=row.tokens) for row in alone]
    paths = [method.sample(network, one, Noise(index[[row // 4 * 4]], ())) for row, one in enumerate(templates)]
    nats = torch.stack([pass_nats(network, path).sum() for path in paths])
    (exact,) = torch.autograd.grad((advantages * nats).sum(), network.head.weight)
    torch.testing.assert_close(network.head.weight.grad, exact, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "base",
    [
        "model=mdlm sampler.reveal=confidence",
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
