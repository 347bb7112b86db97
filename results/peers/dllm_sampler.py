"""Times dllm's sampler for masked diffusion. It runs inside their checkout."""

import sys
from importlib import import_module
from types import ModuleType

from transformers import AutoModelForMaskedLM, AutoTokenizer

from results.peers.timing import Job


def main() -> None:
    job = Job.given()
    for name in ("dllm", "dllm.core"):  # left unrun: they import every trainer, which needs an older transformers
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [name.replace(".", "/")]
    model = AutoModelForMaskedLM.from_pretrained(job.model, dtype=job.dtype).eval()
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.pad_token  # as their loader does
    sampler = import_module("dllm.core.samplers").MDLMSampler(model=model, tokenizer=tokenizer)

    def generate(steps: int) -> list[str]:
        prompts = [tokenizer.encode(job.prompt)] * job.batch
        return tokenizer.batch_decode(
            sampler.sample(prompts, steps=steps, max_new_tokens=job.length, block_size=job.length)
        )

    job.time(lambda: generate(job.steps), lambda: generate(1))


if __name__ == "__main__":
    main()
