"""`make test-docs`: the manual's commands, at a tiny size. The file's name keeps it out of `make test`.

A page's commands run in order, in one folder. It holds the files that the manual leaves to the reader, and a tiny
random model in place of each one on the hub. A run that a page names without training it is trained first.
"""

import glob
import importlib
import io
import json
import re
import shutil
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from xopen import xopen

from ccdd.commands.config import read_request
from ccdd.commands.main import COMMANDS, main
from ccdd.puzzles.base import load_puzzle
from results import make
from tests.support import pretrained
from tests.support.runs import ROOT, train

# Each is added to a command that has the option.
TINY = {
    "train": "max_steps=2 batch_size=8 validation.limit=2 validation.samples=1 optimizer.warmup_steps=0 icl.limit=1 "
    "data.train_size=50 data.valid_size=8 data.test_size=8 rewards.critic_head_start=1 trainer.compile=false "
    "trainer.peak_tflops=0.1",
    "check": "trainer.compile=false",
    "sample": "num_samples=2",
    "evaluate": "num_samples=2 task.limit=4 task.draws=1 task.points=1 task.seeds=1 task.jobs=1 "
    "task.repeats=1 task.live=0 task.sets=1 task.sources=2 task.compile=false task.vocab_size=64 task.train_batch=1 "
    "task.sample_batch=1",
}
NETWORK = "size.width=12 size.heads=2 size.depth=1 size.cond_dim=8"
# These replace a value only where the page gives one.
SMALLER = {"milestone_every": 1, "optimizer.decay_steps": 1, "task.generated": 2, "new_tokens": 32, "length": 40}
SMALLER |= {"encoder.dim": 8, "micro_batch_size": 4}
WINDOW = ("seq_len=1024", "seq_len=512")  # that of a stand-in
NEEDS = {
    "several devices": r"devices=[2-9](?!.*dry_run)|submitit_slurm",
    "a data set on the hub": r"data=(owt|lm1b|ptb|wikitext)|name:\w+/|task\.corpora=\[ptb|task\.tasks=\[|=gsm8k|=FOLDER"
    r"|task=icl(?!.*(task\.file|words|\[position\]))|experiment=(lm1b|owt|ptb|jumps|leak)(?!.*(dry_run|data=))",
    "a model on the hub": r"mdlm-owt",
    "a probe of a model that has learned its task": r"probe=",
}
STAND_INS = {
    "answerdotai/ModernBERT-base": "modernbert",
    "GSAI-ML/LLaDA-8B-Base": "llada",
    "GSAI-ML/LLaDA-8B-Instruct": "llada",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "Qwen/Qwen3-Embedding-0.6B": "qwen3",
    "distilbert/distilgpt2": "llama",
    "openai-community/gpt2": "gpt2",
    "openai-community/gpt2-large": "llama",
    "sentence-transformers/all-MiniLM-L6-v2": "qwen3",
}
PUZZLE_PLUGIN = """
from dataclasses import dataclass
import ccdd
from ccdd.puzzles.sudoku import Sudoku

@ccdd.register("puzzle", "mine")
@dataclass
class Mine(Sudoku):
    shift: int = 0
"""


def commands_of(page):
    """Bash expands the page's variables and loops. It can find no program, and only prints the calls of ours."""
    blocks = re.findall(r"^```bash\n(?!#!)(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    printing = "".join(f"{name}() {{ printf '%s\\t' {name} \"$@\"; echo; }}\n" for name in ("python", "ccdd", "cp"))
    with tempfile.TemporaryDirectory() as empty:
        script = [shutil.which("bash"), "-c", printing + "".join(blocks)]
        ran = subprocess.run(script, cwd=empty, env={"PATH": empty}, capture_output=True, encoding="utf-8")
    assert not re.search("syntax error|unexpected EOF", ran.stderr), page
    return [line.split("\t")[:-1] for line in ran.stdout.splitlines() if "\t" in line and "python\t-\t" not in line]


def readers_files():
    texts = [f"{line} {other}" for line in pretrained.TEXT for other in pretrained.TEXT[:4]]
    pairs = [{"question": f"{number}+1?", "answer": f"#### {number + 1}"} for number in range(40)]
    turns = [zip(("user", "assistant"), pair.values(), strict=True) for pair in pairs]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    task = {"task": "my_task", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "qa.jsonl"}}}
    task |= {"test_split": "test", "output_type": "loglikelihood", "doc_to_text": "question", "doc_to_target": "answer"}
    labels = ["yes", "no"] * 200
    molecules = ["C" * left + middle + "C" * right for left in range(1, 7) for middle in "NOS" for right in range(6)]
    return {
        r"my_puzzles\.py": PUZZLE_PLUGIN,
        r"my_tasks/task\.yaml": json.dumps(task),
        r".*valid\.smi": "\n".join(molecules[:12]),
        r".*\.smi": "\n".join(molecules[12:]),
        r"(chats|test)\.jsonl": "\n".join(map(json.dumps, chats)),
        r"(qa|train|test24)\.jsonl": "\n".join(map(json.dumps, pairs)),
        r"cd3_test\.jsonl": problems("countdown", 3),
        r"cd4_test\.jsonl": problems("countdown", 4),
        r"3sat9_test\.jsonl": problems("sat", 9),
        r"mine\.csv": problems("sudoku", 9),
        r"code\.jsonl": "\n".join(json.dumps({"text": f"x = {number}"}) for number in range(400)),
        r".*\.jsonl": "\n".join(json.dumps({"text": text, "body": text}) for text in texts),
        r".*\.csv": "text,body,label\n" + "\n".join(f"a {n},{n} is {label},{label}" for n, label in enumerate(labels)),
        **{rf"{name}\.txt": "\n".join(f"{name}: {text}" for text in texts) for name in ("finance", "plays")},
        r".*\.txt": "\n".join(texts),
    }


def problems(puzzle, size):
    made = islice(load_puzzle(puzzle).generate(size, Random(0)), 20)
    return "\n".join(json.dumps({"input": one.prompt, "output": one.answer}) for one in made)


def write_inputs(line, contents):
    names = re.findall(r"(?<![\w/.~-])(?:\w+/)?[\w*.-]+\.(?:txt|smi|csv|jsonl)(?:\.gz)?\b", line)
    names += ["my_puzzles.py", "my_tasks/task.yaml", "qa.jsonl"]
    for path in (Path(name.replace("*", "0")) for name in names):
        path.parent.mkdir(exist_ok=True)
        with xopen(path, "wt", encoding="utf-8") as file:
            text = next(text for name, text in contents.items() if re.match(name, str(path)))
            file.write(text.replace("café", path.stem))  # a mixture's sources must differ


def train_missing_runs(options):
    line, kind = " ".join(options), ["seq_len=64"]
    if puzzles := re.search("task=puzzles|task=probe|reward=puzzle", line):
        kind = ["data=sudoku4", "seq_len=34", "data.train_size=50", "data.valid_size=8", "data.test_size=8"]
    elif "chats.jsonl" in line:
        kind += ["data=text", "data.train=chats.jsonl"]
    elif "reviews.csv" in line:  # so that each label is a token
        kind += ["data=text", "data.train=reviews.csv", "data.column=body"]
    given = " ".join(option for option in options if option.startswith("checkpoint="))
    for pattern in re.findall(r"runs/(?:study/|ladder/|decayed/)?[\w*-]+(?![\w.-])", given):
        found = [Path(folder) for folder in glob.glob(pattern)]
        if found and (not puzzles or "kind: puzzle" in (found[0] / "config.yaml").read_text(encoding="utf-8")):
            continue
        for folder in found:
            shutil.rmtree(folder)
        for width in (8, 16, 24) if "*" in pattern else (16,):
            layer = ["encoder=qwen3", f"encoder.layer={len(glob.glob('runs/layer*'))}"] * ("task=layers" in line)
            train(Path(pattern.replace("*", str(width))), *kind, *layer, f"size.width={width}", "milestone_every=3")


def shrunk(command, options):
    options = [re.sub(r"step-\d+", "step-0000001", option).replace(*WINDOW) for option in options]
    typed = {option.partition("=")[0] for option in options}
    if typed & {"dry_run", "--help"}:
        return options
    swept = {option.partition("=")[0] for option in options if "," in option and "-m" in options}
    from_scratch = command == "train" and not typed & {"checkpoint", "branch"}
    extra = [*TINY.get(command, "").split(), *(NETWORK.split() if from_scratch else [])]
    if "branch" in typed:  # it keeps the settings of its run
        extra = []
    if "checkpoint" in typed and "data" not in typed:  # and this keeps the data
        extra = [option for option in extra if not option.startswith("data.")]
    if "task=speed" in options and "checkpoint" not in typed:
        extra.append("size=pico")
    elif "task=icl" in options:
        extra += ["task.examples=4", "task.shots=[1]"]
    groups = [option for option in options if re.match(r"(task|data|experiment)=\w+$", option)]
    known = read_request(command, groups).merge(final=False).known
    extra = [option for option in extra if option == "size=pico" or option.partition("=")[0] in {*known} - swept]
    return [*options, *extra, *(f"{key}={value}" for key, value in SMALLER.items() if key in typed)]


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CASES = [
    pytest.param(page, words, id=f"{page.relative_to(ROOT)}-{number}")
    for page in PAGES
    for number, words in enumerate(commands_of(page), 1)
]


@pytest.fixture(scope="module")
def contents():
    return readers_files()


@pytest.mark.parametrize(("page", "words"), CASES)
def test_a_command_of_the_manual_runs(page, words, contents, tmp_path_factory, monkeypatch, request):
    print(line := " ".join(words))
    for need, pattern in NEEDS.items():
        if re.search(pattern, line):
            pytest.skip(f"needs {need}")
    folder = tmp_path_factory.getbasetemp() / "-".join(page.relative_to(ROOT).parts)
    if not folder.exists():
        shutil.copytree(ROOT / "examples", folder)
        for name, fixture in STAND_INS.items():
            shutil.copytree(request.getfixturevalue(fixture), folder / name)
    monkeypatch.chdir(folder)
    monkeypatch.setattr("sys.stdin", io.StringIO("Name a fruit.\n"))
    monkeypatch.setattr("ccdd.evaluation.speed.matmul_rate", lambda *_, **__: 1e11)  # its products take seconds
    write_inputs(line, contents)
    program, script, *options = words
    if program == "cp":
        shutil.copy(re.sub(r"step-\d+", "step-0000001", script), *options)
    elif (command := script.removesuffix(".py")) not in COMMANDS:
        monkeypatch.setattr(sys, "argv", [script, *options])
        importlib.import_module(command.replace("/", ".")).main()
    else:
        train_missing_runs(options)
        if command == "train" and (output := re.search(r"output_dir=(runs/[\w-]+)", line)):
            shutil.rmtree(output[1], ignore_errors=True)  # two sections of a page may use one name
        assert main([command, *shrunk(command, options)]) == 0


def test_a_trial_of_the_results_fills_every_cell_resumes_and_publishes_nothing(contents, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs("qm9/train.smi qm9/valid.smi", contents)
    published = {file: file.read_bytes() for file in [*PAGES, *make.HERE.glob("*.json")]}
    states = []
    for _ in range(2):
        make.main(["--only", "molecules", "--trial", "--data", "."])
        result = json.loads(Path("runs/results-trial/molecules/molecules.json").read_bytes())
        states.append((result["cells"], {file: file.stat().st_mtime_ns for file in tmp_path.rglob("last.ckpt")}))
    assert states[0] == states[1] and len(states[0][1]) == 18
    assert len({(cell["row"], cell["column"], cell["seed"]) for cell in result["cells"]}) == len(result["cells"]) == 24
    assert published == {file: file.read_bytes() for file in [*PAGES, *make.HERE.glob("*.json")]}


def test_molecules_count_once_and_their_temperature_is_chosen_on_other_samples(tmp_path):
    from examples.molecules import Settings, measure

    (file := tmp_path / "known.smi").write_text("CCO\nCCN\nCCC\n")
    texts = {(0, 1): "CCO CCO CCO CCO", (1, 1): "CCO CCN ( (", (0, 0): "CCO CCN CCC (", (1, 0): "OCC CCO CCF ("}
    model = SimpleNamespace(generate=lambda count, steps, temperature, seed: texts[temperature, seed].split())
    figures, _ = measure(model, Settings([file], temperature=[0, 1], samples=4))
    assert figures == {"temperature": 1, "valid": 0.75, "known": 0.25, "known_when_choosing": 0.5}
