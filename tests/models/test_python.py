"""`score`, `hidden_states` and `stream`."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import ccdd
from ccdd import Inputs
from ccdd.backbones.base import build_backbone
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.methods.build import build_method
from tests.support.runs import sample

TEXTS = ["The cat sat near the old mill.", "A", "The dog ran"]


@pytest.fixture(scope="module")
def models(trained, gpt2, llama, llada, dream, modernbert):
    """Ours is also given the weights of an autoregressive model, and the layout of packed text."""
    folders = {"gpt2": gpt2, "llama": llama, "llada": llada, "dream": dream, "modernbert": modernbert}
    folders |= dict.fromkeys(("rows", "packed", "ar"), trained)
    found = {name: ccdd.load(folder, chat=False, precision="32-true") for name, folder in folders.items()}
    spec = found["packed"].spec = replace(found["rows"].spec, layout="packed", seq_len=48)
    shape = replace(spec.architecture, kind="ar", latent_dim=0)
    found["ar"].spec = replace(spec, architecture=shape, method=build_method("ar", spec.method.tokens))
    found["ar"].denoiser = build_backbone(shape).eval()
    for name in ("packed", "ar"):
        for weight in found[name].denoiser.parameters():
            weight.data += 0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return found


@pytest.mark.parametrize("name", ["packed", "ar", "llada", "dream", "modernbert", "gpt2"])
def test_a_batch_equals_its_texts_one_by_one(models, name):
    model, prompts = models[name], ["", "The", "A bird. "]
    alone = [model.score([text], prompt, draws=3, batch_size=1)[0] for text, prompt in zip(TEXTS, prompts, strict=True)]
    assert model.score(TEXTS, prompts, draws=3) == pytest.approx(alone, rel=1e-4) and min(alone) > 0
    states = [model.hidden_states([text], [0, -1])[0] for text in TEXTS]
    torch.testing.assert_close(model.hidden_states(TEXTS, [0, -1]), states, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_causal_models_score_is_transformers_own_loss(models, name):
    model = models[name]
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(model.path), AutoTokenizer.from_pretrained(model.path)

    def nats(ids, given):
        labels = torch.tensor([[-100] * given + ids[given:]])
        return stock(torch.tensor([ids]), labels=labels).loss.item() * (len(ids) - given)

    starting = [[tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)] for text in TEXTS]
    assert model.score(TEXTS) == pytest.approx([nats(ids, 1) for ids in starting], rel=1e-5)
    after_prompt = nats(tokenizer.encode("The cat sat near"), len(tokenizer.encode("The cat")))
    assert model.score([" sat near", "sat near"], ["The cat", "The cat "]) == pytest.approx(
        [after_prompt] * 2, rel=1e-5
    )
    # "The" is one token, and no letter of it may go unscored.
    prompt, rest = tokenizer.encode("Th"), tokenizer.encode("e cat", add_special_tokens=False)
    assert model.score(["e cat"], "Th") == pytest.approx([nats(prompt + rest, len(prompt))], rel=1e-5)


def test_the_bound_of_two_tokens_is_the_mean_over_both_orders(models):
    model = models["modernbert"]
    stock, tokenizer = AutoModelForMaskedLM.from_pretrained(model.path), AutoTokenizer.from_pretrained(model.path)
    ids, mask = torch.tensor(tokenizer.encode("AB")), tokenizer.mask_token_id

    def nats(place, masked):
        logits = stock(ids.index_fill(0, torch.tensor(masked), mask)[None]).logits[0, place].detach()
        return -logits.index_fill(0, torch.tensor(mask), -torch.inf).log_softmax(0)[ids[place]].item()

    expected = (nats(1, [1, 2]) + nats(2, [2]) + nats(2, [1, 2]) + nats(1, [1])) / 2
    assert model.score(["AB"], draws=1000, batch_size=1000) == pytest.approx([expected], rel=0.01)


@pytest.mark.parametrize("layout", ["packed", "rows", "pairs"])
def test_a_uniform_model_pays_for_each_token_once_and_for_the_end_of_a_row(trained, layout):
    model = ccdd.load(trained)
    model.spec, tokenizer = replace(model.spec, layout=layout), model.spec.tokenizer
    for weight in model.denoiser.head.parameters():
        weight.zero_()
    texts = [" a" * 3, " a" * 20, ""]
    given = len(tokenizer.encode("the")) + (layout == "pairs")
    assert [len(tokenizer.encode(text)) for text in texts] == [3, 20, 0]
    counts = [3, 20, 0] if layout == "packed" else [16 - given, 32 - given, 16 - given]
    expected = [count * math.log(tokenizer.vocab_size - 1) for count in counts]
    assert model.score(texts, "the", draws=2) == pytest.approx(expected, rel=1e-5)


def test_a_score_warns_when_the_tokenizer_loses_part_of_the_text(trained):
    model, warned = ccdd.load(trained), []
    model.warn = warned.append
    model.score([" The cat.\n", ""], draws=1)
    assert not warned
    state = model.spec.tokenizer.state()
    uncased = json.dumps(json.loads(state["backend"]) | {"normalizer": {"type": "Lowercase"}})
    model.spec = replace(model.spec, tokenizer=Tokenizer.from_state(state | {"backend": uncased}))
    model.score(["The cat."], draws=1)
    assert "loses part of a text" in warned[0]


@pytest.mark.parametrize("name", ["gpt2", "llama", "modernbert"])
def test_hidden_states_are_transformers_own_at_the_texts_tokens(models, name):
    model, kind = models[name], AutoModelForMaskedLM if name == "modernbert" else AutoModelForCausalLM
    ids = torch.tensor([AutoTokenizer.from_pretrained(model.path).encode(TEXTS[0])])
    states = torch.cat(kind.from_pretrained(model.path)(ids, output_hidden_states=True).hidden_states)
    own = {"gpt2": slice(None), "llama": slice(1, None), "modernbert": slice(1, -1)}[name]
    torch.testing.assert_close(model.hidden_states(TEXTS[:1])[0], states[:, own], rtol=1e-4, atol=1e-4)


def test_our_states_stand_at_the_token_that_was_read(models):
    tokens = torch.tensor(models["ar"].spec.tokenizer.encode(TEXTS[2]))
    (states,) = models["ar"].hidden_states(TEXTS[2:], [0])
    torch.testing.assert_close(states[0], models["ar"].denoiser.embedding(tokens))
    clean = models["packed"].denoiser(Inputs(tokens[None], None, torch.zeros(1), torch.zeros(1), layers=[1, 2]))
    expected = torch.cat([clean.states["tokens"][layer] for layer in (2, 1)])
    torch.testing.assert_close(models["packed"].hidden_states(TEXTS[2:], [2, 1])[0], expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rows", {"prompt": "The", "steps": 4, "guidance": 1.5}),
        ("packed", {"prompt": "The", "steps": 2, "length": 60}),
        ("modernbert", {"template": "The {3} near {2}.", "reveal": "threshold"}),
        ("gpt2", {"prompt": "The cat", "new_tokens": 12}),
        ("ar", {"prompt": "The", "new_tokens": 12}),
    ],
)
def test_a_stream_ends_with_the_generated_text(models, name, options):
    model = models[name]
    drafts = list(model.stream(seed=3, mask="§§", **options))
    assert drafts[-1:] == model.generate(seed=3, **options) and len(drafts) > 1
    assert all(draft.startswith("The") for draft in drafts) and all(a != b for a, b in pairwise(drafts))
    if model.spec.method.causal:
        assert all(later.startswith(earlier) for earlier, later in pairwise(drafts))
    else:
        assert "§§" in "".join(drafts) and "§§" not in drafts[-1]


def test_a_stream_runs_a_step_at_a_time_and_leaves_the_callers_modes_alone(trained):
    model, passes = ccdd.load(trained, precision="bf16-mixed"), []
    model.denoiser.register_forward_pre_hook(lambda *_: passes.append(torch.is_autocast_enabled("cpu")))
    drafts = model.stream("The", steps=8, reveal="even")
    next(drafts)
    assert passes == [True] and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_sampling_casts_each_weight_to_bf16_once(trained):
    model = ccdd.load(trained, precision="bf16-mixed")
    with torch.profiler.profile(record_shapes=True) as profile:
        model.generate(2, steps=3, reveal="even")
    casts = [
        event for event in profile.events() if event.name == "aten::_to_copy" and event.input_shapes[0] == [16, 64]
    ]
    assert len(casts) == 2  # the last matrix of each of two MLPs
    assert not any(weight.requires_grad for weight in model.denoiser.parameters())


def test_the_command_records_the_precision_that_auto_chose(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("ccdd.common.devices.has_bf16", lambda device: True)
    sample(trained, tmp_path, "num_samples=1")
    assert json.loads((tmp_path / "sampling.json").read_text())["precision"] == "bf16-mixed"


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda model: model.score("one text"), "Put it in a list"),
        (lambda model: model.score(["a", None]), r"texts\[1\] is NoneType"),
        (lambda model: model.score(["a", "b"], ["p"]), "2 texts and 1 prompts"),
        (lambda model: model.score(["a"], draws=0), "draws is 0"),
        (lambda model: model.hidden_states(["a"], [0, 6]), "layers 0 to 2"),
        (lambda model: model.hidden_states(["a", " a" * 17]), "Text 1 has 17 tokens"),
        (lambda model: model.stream(["a", "b"]), "one string"),
        (lambda model: model.stream("a", steps=0), "steps is 0"),
        (lambda model: model.stream("a", mask=None), "mask is NoneType"),
        (lambda model: model.score(None), "texts is one NoneType"),
        (lambda model: model.score(["a"], prompts=3), "prompts is one int"),
        (lambda model: model.score(["a"], draws=None), "draws is None"),
        (lambda model: model.hidden_states(["a"], 1.0), "layers is one float"),
        (lambda model: ccdd.load(None), "checkpoint is null"),
        (lambda model: ccdd.load(model.path, weights=["raw"]), "weights is"),
    ],
)
def test_a_bad_call_is_named_at_once(models, call, named):
    with pytest.raises(ccdd.UserError, match=named):
        call(models["rows"])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"new_tokens": 3.0}, "whole number"),
        ({"num_samples": 10**9}, "at most 1,000,000"),
        ({"prompt": "a\ud800"}, "surrogate"),
    ],
)
def test_a_slip_gets_a_quick_refusal(trained, options, named):
    with pytest.raises(ccdd.UserError, match=named):
        ccdd.load(trained).generate(**options)


def test_streaming_decodes_in_proportion_to_its_text(trained, monkeypatch):
    model, counts = ccdd.load(trained), []
    pieces = model.spec.tokenizer.pieces
    monkeypatch.setattr(model.spec.tokenizer, "pieces", lambda ids: counts.append(len(ids)) or pieces(ids))
    totals = [list(model.stream(length=length)) and sum(counts) for length in (80, 800)]
    assert totals[1] - totals[0] < 13 * totals[0]


def test_loading_and_sampling_import_no_heavy_library(trained):
    heavy = {"torchmetrics", "scipy", "matplotlib", "lightning", "transformers"}
    calls = f"model = ccdd.load({str(trained)!r}); model.generate(); model.spec.tokenizer.chat.end"
    code = f"import sys, ccdd; {calls}; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
