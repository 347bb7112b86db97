"""The outside causal model that scores samples for `gen_ppl`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from ccdd.errors import require
from ccdd.evaluation.outside import load_causal

PASS_TOKENS = 1024  # the judge builds its own logits, so a pass holds no more positions than this


class Judge:
    def __init__(self, name: str, device: torch.device) -> None:
        fix = "Set task.judge to a causal language model's hub id or folder, or to null to go without gen_ppl."
        self.tokenizer, self.model = load_causal(name, device, torch.float32, fix)
        self.device = device
        self.start = next(
            (i for i in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if i is not None), None
        )
        require(self.start is not None, f"The judge {name!r} has no token to start a text with. {fix}")
        self.window = min(getattr(self.model.config, "max_position_embeddings", PASS_TOKENS), PASS_TOKENS)

    def score(self, texts: Sequence[str], prompts: Sequence[str]) -> list[tuple[float, int]]:
        """Each text's nats and its number of the judge's tokens, without those of the prompt that it begins with.

        A start token comes first, so every token is scored. A text longer than the judge's window is read in windows
        that overlap by half.
        """
        windows = []  # (text, ids, how many of them are only context)
        for number, (text, prompt) in enumerate(zip(texts, prompts, strict=True)):
            encoded = self.tokenizer(
                text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
            )
            ids = [self.start, *encoded["input_ids"]]
            done = 1 + sum(end <= len(prompt) for _, end in encoded["offset_mapping"] if prompt)
            while done < len(ids):
                begin = max(0, min(done - self.window // 2, len(ids) - self.window))
                windows.append((number, ids[begin : begin + self.window], done - begin))
                done = begin + self.window
        scores = [(0.0, 0)] * len(texts)
        windows.sort(key=lambda window: len(window[1]))
        while windows:
            group = [windows.pop() for _ in range(min(len(windows), PASS_TOKENS // len(windows[-1][1])))]
            # Padding comes last, where a causal model's earlier positions cannot see it.
            tokens = pad_sequence([torch.tensor(ids) for _, ids, _ in group], batch_first=True).to(self.device)
            logits = self.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
            for (number, ids, context), row, scored in zip(group, tokens, logits, strict=True):
                nats = F.cross_entropy(scored[context - 1 : len(ids) - 1], row[context : len(ids)], reduction="sum")
                scores[number] = (scores[number][0] + float(nats), scores[number][1] + len(ids) - context)
        return scores
