"""The outside causal model that scores samples for `gen_ppl`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from ccdd.errors import UserError, first_line, require

PASS_TOKENS = 1024  # the judge builds its own logits, so a pass holds no more positions than this


class Judge:
    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        fix = "Set task.judge to a causal language model's hub id or folder, or to null to go without gen_ppl."
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model, report = AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:  # the hub client, safetensors and transformers each raise their own kinds
            raise UserError(f"The judge {name!r} could not be loaded: {first_line(error)}\n{fix}") from error
        require(not report["missing_keys"], f"The judge {name!r} lacks weights that a language model needs. {fix}")
        self.model, self.device = model.to(device).eval().requires_grad_(False), device
        self.start = next(
            (i for i in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if i is not None), None
        )
        require(self.start is not None and self._is_causal(), f"The judge {name!r} is not a causal model. {fix}")
        self.window = min(getattr(model.config, "max_position_embeddings", PASS_TOKENS), PASS_TOKENS)

    def _is_causal(self) -> bool:
        """transformers will load BERT or RoBERTa under this class, and they would see the token being scored."""
        first, second = self.model(torch.tensor([[1, 2], [1, 3]], device=self.device)).logits[:, 0]
        return torch.allclose(first, second, atol=1e-5, rtol=1e-5)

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
