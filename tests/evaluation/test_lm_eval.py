import json
import math
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import ccdd
from ccdd import Inputs
from ccdd.data.tokenizers.tokenizer import Tokenizer
from ccdd.evaluation.comparison import figures_of
from ccdd.models.scoring import framed, in_windows
from tests.support.runs import ROOT, evaluate

pytest.importorskip("lm_eval")


def harness(folder, draws=4, batch_size=8):
    from ccdd.evaluation.lm_eval.harness import HarnessModel

    model = ccdd.load(folder, chat=False, device="cpu", precision="32-true")
    return HarnessModel(model, {"steps": 4}, None, draws, 0, batch_size)


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


def test_a_causal_models_answers_are_those_of_lm_evals_own_wrapper(gpt2):
    from lm_eval.models.huggingface import HFLM

    ours = harness(gpt2)
    theirs = HFLM(
        AutoModelForCausalLM.from_pretrained(gpt2), tokenizer=AutoTokenizer.from_pretrained(gpt2), device="cpu"
    )
    pairs = requests(
        ("The cat", " sat near"), ("The dog ran ", "near the mill"), ("", "The"), ("The cat sat. " * 12, "A dog")
    )
    assert [x for x, _ in ours.loglikelihood(pairs)] == pytest.approx(
        [x for x, _ in theirs.loglikelihood(pairs)], rel=1e-5
    )
    texts = requests(("The cat sat near the old tree",), ("The cat sat. " * 20,))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), rel=1e-5)
    (whole,) = ours.generate_until(requests(("The cat", {"max_gen_toks": 6})))
    asks = requests(
        *(("The cat", {"until": [stop], "max_gen_toks": 6, "do_sample": False}) for stop in ("§§", whole[-1]))
    )
    assert ours.generate_until(asks) == theirs.generate_until(asks) == [whole, whole.partition(whole[-1])[0]]


def test_a_continuation_that_starts_inside_a_token_is_scored_whole(gpt2):
    wrapper, network = harness(gpt2), AutoModelForCausalLM.from_pretrained(gpt2)
    encode = wrapper.model.spec.tokenizer.encode
    context, endings = "A dog sat near th", ("e.", "e old.", "y.")
    assert len(encode(context + "e")) <= len(encode(context))  # so slicing by length would drop the "e"
    expected = []
    for ending in endings:
        ids = torch.tensor([encode(context) + encode(ending)])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(encode(context)), -100)
        expected.append(-network(ids, labels=labels).loss.item() * len(encode(ending)))
    scores = wrapper.loglikelihood(requests(*((context, ending) for ending in endings)))
    assert [score for score, _ in scores] == pytest.approx(expected, rel=1e-5)
    assert wrapper.split_tokens >= 2


@pytest.mark.parametrize(
    ("name", "scored"),
    [("gpt2", ["day.", "key."]), ("sentence-transformers/all-MiniLM-L6-v2", ["monday.", "monkey."])],
)
def test_options_that_end_a_word_differently_are_told_apart(gpt2, name, scored):
    """WordPiece cannot start a text inside a word, so there the whole word is scored."""
    wrapper, tokenizer = harness(gpt2), Tokenizer.from_pretrained(name)
    wrapper.model.spec = replace(wrapper.model.spec, tokenizer=tokenizer)
    (first, day), (second, key) = (wrapper._split("We met on Mon", ending) for ending in ("day.", "key."))
    assert first == second and [tokenizer.decode(day), tokenizer.decode(key)] == scored


@pytest.mark.parametrize("family", ["gpt2", "llada", "modernbert"])
def test_only_the_greedy_continuation_is_called_greedy(request, family):
    from ccdd.evaluation.lm_eval.harness import is_greedy

    wrapper = harness(request.getfixturevalue(family))
    model = wrapper.model
    canvases = model.canvases(1, "The cat", new_tokens=3)
    (sample,) = model.sample(canvases, model.sampler(temperature=0, steps=3, reveal="confidence"), 0, 1)
    context, wanted = canvases[0].tokens[:-3], sample.tokens[-3:]
    items = [framed(model, context, tokens) for tokens in (wanted, [*wanted[:2], wanted[2] ^ 1])]
    assert is_greedy(model, items, 2) == [True, False]


def test_a_diffusion_models_likelihood_averages_both_orders_whatever_the_batch(llada):
    wrapper = harness(llada, draws=400, batch_size=64)
    model, tokenizer, mask = wrapper.model.denoiser, wrapper.model.spec.tokenizer, wrapper.model.spec.tokenizer.mask_id
    context, (a, b) = tokenizer.encode("The cat"), tokenizer.encode("zq")

    def log_p(pair, place, token):
        hidden = model(Inputs(torch.tensor([context + pair]), None, torch.ones(1), torch.ones(1))).hidden[:, place - 2]
        return float(next(model.head.logits(hidden))[1].log_softmax(1)[0, token])

    orders = (
        log_p([mask, mask], 0, a) + log_p([a, mask], 1, b),
        log_p([mask, mask], 1, b) + log_p([mask, b], 0, a),
    )
    assert abs(orders[0] - orders[1]) > 0.2  # so one order alone would miss the tolerance
    expected = sum(orders) / 2
    pairs = requests(("The cat", "zq"), ("A much longer context", " than that"))
    assert wrapper.loglikelihood(pairs[:1])[0][0] == pytest.approx(expected, abs=0.07)
    together, alone = (harness(llada, batch_size=size).loglikelihood(pairs) for size in (8, 1))
    assert [x for x, _ in together] == pytest.approx([x for x, _ in alone], rel=1e-5)


def test_a_text_longer_than_the_window_has_each_token_scored_once(trained):
    wrapper, text = harness(trained), "Once there was a cat. " * 6
    count = len(wrapper.model.spec.tokenizer.encode(text))
    parts = in_windows(wrapper.model, [], wrapper.model.spec.tokenizer.encode(text))
    assert sum(len(part.wanted) for part in parts) == count > 16 >= max(sum(map(len, part)) for part in parts)
    nats = -wrapper.loglikelihood_rolling(requests((text,)))[0] / count
    assert nats == pytest.approx(math.log(wrapper.model.spec.tokenizer.vocab_size), rel=0.1)  # it is hardly trained


def test_our_checkpoint_is_scored_on_a_local_multiple_choice_task(trained, public_data, tmp_path, capsys):
    task = {
        "task": "local_arc",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(public_data / "arc/arc_challenge_test.jsonl")},
            "cache_dir": str(tmp_path / "datasets"),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "{{options | map(attribute='text') | list}}",
        "doc_to_target": "{{(options | map(attribute='label') | list).index(answer)}}",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "arc.yaml").write_text(yaml.safe_dump(task))
    options = [
        "task=lm_eval",
        f"task.include_path={tmp_path}",
        "task.tasks=local_arc",
        "task.limit=5",
        "task.draws=2",
        "precision=32-true",
    ]
    with mock.patch.dict("os.environ", LOCAL_RANK="1"):  # as on the second of several devices
        results = evaluate(trained, tmp_path / "out", *options)
    rows = [json.loads(line) for line in (tmp_path / "out/predictions.jsonl").read_text().splitlines()]
    scores = [score for score, _ in harness(trained, draws=2).loglikelihood(requests(*rows[0]["arguments"]))]
    assert [score for score, _ in rows[0]["filtered_resps"]] == pytest.approx(scores, rel=1e-4)
    assert figures_of("lm_eval", [results]) == [{"local_arc/acc": sum(row["acc"] for row in rows) / 5}]
    assert (results["grader_version"], results["precision"]) == (3, "32-true")
    assert results["cut"] > 0 and "lost their beginning" in capsys.readouterr().err


def test_our_script_does_not_hide_hugging_faces_evaluate(monkeypatch):
    from ccdd.evaluation.lm_eval.task import _import_hugging_face_evaluate

    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.delitem(sys.modules, "evaluate", raising=False)
    assert find_spec("evaluate").origin == str(ROOT / "evaluate.py")
    _import_hugging_face_evaluate()
    assert callable(sys.modules["evaluate"].load) and sys.path[0] == str(ROOT)


def test_neither_the_batch_nor_a_later_document_changes_an_answer(trained):
    from ccdd.evaluation.lm_eval.harness import is_greedy
    from ccdd.models.scoring import Continuation

    wrapper, clocks = harness(trained), []
    model = wrapper.model
    model.denoiser.register_forward_pre_hook(lambda _, inputs: clocks.append(float(inputs[0][2][0])))
    is_greedy(model, [Continuation([1], [2], []), Continuation([1], [2, 3, 4], [])], 8)
    assert clocks[:2] == [1, 1]  # each starts with everything masked, as it would alone
    model.denoiser.head.bias.data[model.spec.tokenizer.eos_id] = 100
    assert wrapper.generate_until(requests(("Once", {"max_gen_toks": 4}))) == [""]
