"""What a run will cost, by arithmetic: no text is read, and neither the model's weights nor its encoder are loaded."""

import logging
import math
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import nn

from ccdd.backbones.base import Backbone
from ccdd.backbones.head import loss_rows
from ccdd.common.devices import GPUS, known_gpu, matmul_rate
from ccdd.common.errors import UserError, first_line, require
from ccdd.common.hub import without_hub_code
from ccdd.common.storage import human_bytes
from ccdd.data.corpus import Source
from ccdd.data.sources.hub import HubSource
from ccdd.data.sources.text import TextSource
from ccdd.data.tokenizers.tokenizer import load_separators
from ccdd.evaluation.scaling import training_flops
from ccdd.evaluation.tables import print_table
from ccdd.modules.base import DiffusionModule
from ccdd.options.layers import Request
from ccdd.training import assemble
from ccdd.training.disk import checkpoint_bytes, checkpoint_count, why_uncached
from ccdd.training.launch import local_devices
from ccdd.training.plan import Plan
from ccdd.training.rehearsal import small_trial
from ccdd.training.settings import TrainSettings

log = logging.getLogger(__name__)
MFU = {"cuda": 0.3, "cpu": 0.5}  # assumed. On a GPU it is of the data sheet's rate, and on a CPU of a matrix product's
BYTES_A_TOKEN = 4.3  # of 50,000 tokens. Those of a smaller vocabulary shorten with its logarithm
ACTIVATIONS = 26  # values that a DiT block keeps for each position and unit of width
# So that the paper's experiments need no download: tokens with a mask, and weights outside the embedding.
KNOWN_MODELS = {
    "Qwen/Qwen3-Embedding-0.6B": (151_670, 440e6),
    "FacebookAI/roberta-base": (50_265, 85e6),
    "sentence-transformers/all-MiniLM-L6-v2": (30_522, 11e6),
    "openai-community/gpt2": (50_258, 85e6),
}
KNOWN_TOKENS = {"lm1b": 0.94e9, "openwebtext": 9.05e9, "wikitext": 0.12e9, "ptb": 1.2e6}


@dataclass(frozen=True)
class Costs:
    table: dict[str, str]
    cache_bytes: float
    checkpoint_bytes: float
    vocab_size: int
    rows: int  # in one pass


def _sizes(name: str, revision: str | None, with_weights: bool = False) -> tuple[int, float]:
    """A pretrained model's vocabulary, and its weights outside the embedding."""
    if name in KNOWN_MODELS:
        return KNOWN_MODELS[name]
    log.info(f"Waiting for the {'config' if with_weights else 'tokenizer'} of {name}.")
    vocab_size = load_separators(name, revision).appended.vocab_size
    if not with_weights:
        return vocab_size, 0
    from transformers import AutoConfig, AutoModel

    try:
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
            model = AutoModel.from_config(config, **without_hub_code())
        return vocab_size, model.num_parameters(exclude_embeddings=True)
    except Exception as error:  # the hub client and transformers each raise their own kinds
        raise UserError(f"The encoder {name} cannot be read: {first_line(error)}\nCheck encoder.name.") from error


def _corpus_tokens(source: Source, settings: TrainSettings, per_token: float) -> float:
    """0 if it is not known. A token has `per_token` bytes."""
    if isinstance(source, TextSource):
        return sum(file.stat().st_size for file in source.files("train")) / per_token
    known = next((tokens for name, tokens in KNOWN_TOKENS.items() if name in getattr(source, "name", "").lower()), 0)
    if not known and isinstance(source, HubSource) and settings.data.get("weights"):  # only a mixture asks the hub
        return source.training_bytes() / per_token
    return known or (getattr(source, "train_size", None) or 0) * settings.seq_len


def _epochs(tokens: float, corpus: float) -> str:
    return f"about {corpus:,.0f} ({tokens / corpus:,.2f} epochs)" if corpus else "not known yet"


def _size(network: nn.Module, only_trained: bool = False) -> int:
    return sum(weight.numel() for weight in network.parameters() if weight.requires_grad or not only_trained)


def estimate(plan: Plan) -> Costs:
    settings, earlier, length, source = plan.settings, plan.earlier, plan.settings.seq_len, plan.source
    contextual = "latent" in settings.needs and settings.encoder.kind in (None, "contextual")
    name = plan.tokenizer_name
    fitted = {"bpe": settings.tokenizer.vocab_size, "chars": 128}.get(name)
    vocab_size = (earlier.tokenizer.vocab_size if earlier else fitted) or _sizes(name, settings.tokenizer.revision)[0]
    encoder_name = settings.encoder.name if contextual else None
    encoder = _sizes(encoder_name, settings.encoder.revision, with_weights=True)[1] if encoder_name else 0
    spec = assemble.untrained_spec(settings, vocab_size, earlier)
    shape = spec.architecture
    unloaded = spec.with_base(replace(shape.base, frozen=False)) if shape.base else spec
    with torch.device("meta"):  # the module also holds what rewards need: the starting model, and any critic
        module = DiffusionModule(unloaded, None, settings, {})
    network, count = module.denoiser, _size(module.denoiser)
    held, trained = _size(module), _size(module, only_trained=True)

    gpu, chosen = settings.estimate_for, settings.trainer
    require(gpu is None or gpu.upper() in GPUS, f"estimate_for is {gpu!r}. Choose from {', '.join(GPUS)}.")
    device = torch.device("cuda") if gpu else plan.device
    bf16 = chosen.precision in ("auto", "bf16-mixed") if gpu else plan.bf16
    devices = chosen.num_nodes * (1 if gpu and chosen.devices in ("auto", -1) else local_devices(chosen, device))
    require(settings.batch_size >= devices, f"batch_size={settings.batch_size} counts all {devices} devices. Raise it.")
    gpu = gpu or (known_gpu(device) if bf16 else None)
    peak = GPUS[gpu.upper()].tflops * 1e12 if gpu else matmul_rate(device, torch.bfloat16 if bf16 else torch.float32)
    share = -(-settings.batch_size // devices)
    rows, start = min(share, settings.micro_batch_size or share), plan.folder.step if plan.folder.is_new_branch else 0
    tokens = (settings.max_steps - start) * settings.batch_size * length

    if settings.reward:  # the passes of a sampler are known only by running it
        (trial := small_trial(replace(settings, batch_size=rows), length)).run()
        flops, cost = trial.flops(network, tokens), 2.0 if "critic" in settings.rewards.names else 1.0
    else:
        flops = training_flops(spec, cast(Backbone, network), tokens)
        cost = spec.method.objective.cost(shape.loops) / shape.loops
    per_token = 1 if name == "chars" else BYTES_A_TOKEN * min(1, math.log(vocab_size, 50_000))
    sizes = [_corpus_tokens(part, settings, per_token) for part in source.sources]
    corpus = sum(sizes) if all(sizes) else 0
    cached = bool(encoder and settings.encoder.cache and not why_uncached(settings) and tokens >= corpus)
    encoding = 2 * encoder * (corpus if cached else tokens) / (peak * MFU[device.type]) / 3600
    hours = flops / (peak * MFU[device.type]) / 3600 + (0 if cached else encoding)

    blocks = network.training_flops(1, length, 0) / (72 * shape.width**2)  # in DiT blocks of this width
    kept = 1 + 2 * blocks / ACTIVATIONS if chosen.activation_checkpointing else blocks * cost
    activations = rows * length * kept * ACTIVATIONS * shape.width * (2 if bf16 else 4)
    stored = checkpoint_bytes(settings, trained)
    state = (stored + 4 * held) / (devices if chosen.strategy == "fsdp" else 1)  # and gradients, or a frozen base
    head = 8 * vocab_size * (min(rows * length, loss_rows(vocab_size, shape.width, device.type)) + shape.width)
    memory = state + activations + head + (4 * (encoder + vocab_size * 1024) if encoder else 0)
    on_disk = corpus * (2 if vocab_size <= 2**16 else 4), corpus * 2 * shape.latent_dim * cached
    checkpoints = checkpoint_count(settings)
    table = {
        "parameters": f"{count:,}" + (f", of which {own:,} train" if (own := _size(network, True)) < count else ""),
        "batch": f"{settings.batch_size} × {length} tokens: {devices} device(s), "
        f"{-(-share // rows)} pass(es) of up to {rows} sequences each",
        "tokens to train on": f"{tokens:,}",
        "tokens in the corpus": _epochs(tokens, corpus),
        **{
            f"{part:.1%} from {name}": _epochs(part * tokens, size)
            for name, part, size in zip(source.parts, source.shares, sizes, strict=False)
        },
        "estimated time": f"{hours / devices:,.3g} hours: {hours:,.3g} on one {gpu or 'such ' + device.type}, "
        f"assuming {MFU[device.type]:.0%} of {peak / 1e12:.3g} TFLOPS" + ", which needs large passes" * bool(gpu),
        "estimated preparation": f"{encoding:,.3g} hours of one device, to fill the latent cache" if cached else "",
        "estimated memory": f"{human_bytes(memory)} a device: {human_bytes(state)} weights and optimizer, "
        f"{human_bytes(activations)} activations" + (f"; an {gpu} has {GPUS[gpu.upper()].gigabytes} GB" if gpu else ""),
        "estimated disk": f"{human_bytes(on_disk[0])} of tokens, {human_bytes(on_disk[1])} of latents, "
        f"{human_bytes(checkpoints * stored)} for up to {checkpoints} checkpoints",
    }
    return Costs(table, sum(on_disk), checkpoints * stored, vocab_size, rows)


def dry_run(request: Request) -> None:
    plan = Plan(request)
    print_table(f"Dry run of {plan.folder.path}", ["", ""], [row for row in estimate(plan).table.items() if row[1]])
    log.info("No text was read. `ccdd prepare` with the same options checks and prepares it.")
