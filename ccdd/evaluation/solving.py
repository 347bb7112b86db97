"""Answers to puzzles, from our models and from outside ones. A solver is given prompts, and never their answers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ccdd.diffusion.denoiser import Denoiser
from ccdd.errors import require
from ccdd.sampling.canvas import Canvas
from ccdd.sampling.generate import generate
from ccdd.sampling.settings import Sampler
from ccdd.spec import ModelSpec


class Answer(NamedTuple):
    text: str
    nfe: int


def solve(
    model: Denoiser,
    spec: ModelSpec,
    prompts: Sequence[str],
    sampler: Sampler,
    seed: int,
    batch_size: int,
    device: torch.device,
) -> list[Answer]:
    """The model fills the whole window after each prompt, so it is not told the answer's length either."""
    tokenizer, window = spec.tokenizer, spec.seq_len
    canvases = [Canvas.from_prompt(prompt, tokenizer, window, window, separated=True) for prompt in prompts]
    samples = generate(model, spec, canvases, sampler, seed, batch_size, device)
    return [Answer(tokenizer.decode(sample.tokens[sample.canvas.given_end :]), sample.nfe) for sample in samples]


def few_shot_prompt(tokenizer: Any, instruction: str, shots: Sequence[tuple[str, str]], prompt: str) -> str:
    """A conversation for a chat model, and lines to continue for any other."""
    if tokenizer.chat_template is None:
        examples = "".join(f"Problem: {problem}\nAnswer: {answer}\n\n" for problem, answer in shots)
        return f"{instruction}\n\n{examples}Problem: {prompt}\nAnswer:"
    turns = [text for shot in shots for text in shot] + [prompt]
    turns[0] = f"{instruction}\n\n{turns[0]}"
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def ask(tokenizer: Any, model: Any, texts: Sequence[str], new_tokens: int) -> list[Answer]:
    """The first line of an outside model's greedy continuation of each text."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"add_special_tokens": tokenizer.chat_template is None, "padding": True, "padding_side": "left"}
    inputs = tokenizer(list(texts), return_tensors="pt", return_token_type_ids=False, **options).to(model.device)
    length, window = inputs["input_ids"].shape[1], getattr(model.config, "max_position_embeddings", None)
    require(
        window is None or length + new_tokens <= window,
        f"The prompt takes {length} tokens and the answer may take {new_tokens}, but {model.name_or_path} reads only "
        f"{window}. Lower task.shots, or choose another model.",
    )
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "pad_token_id": tokenizer.pad_token_id}
    outputs = model.generate(**inputs, **greedy, max_new_tokens=new_tokens)[:, length:]
    answers = []
    for row in outputs:
        line = tokenizer.decode(row, skip_special_tokens=True).strip().partition("\n")[0]
        answers.append(Answer(line.strip(), min(len(row), 1 + int((row != tokenizer.pad_token_id).sum()))))
    return answers
