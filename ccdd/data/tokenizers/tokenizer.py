"""Text to ids and back, with the special ids that diffusion needs. A tokenizer is loaded or fitted."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from ccdd.common.errors import UserError, explained, require
from ccdd.common.registry import lookup
from ccdd.common.storage import fingerprint
from ccdd.data.tokenizers.chat import PLAIN, Chat, ChatTemplate, template_of

REPLACEMENT = "\ufffd"  # what the bytes of an unfinished character decode to
# A byte-level vocabulary spells a visible byte as itself, and the others with the characters from U+0100 on.
_UNSEEN = [*range(33), *range(127, 161), 173]
_BYTES = {chr(256 + _UNSEEN.index(byte) if byte in _UNSEEN else byte): byte for byte in range(256)}
_BYTE = re.compile("<0x[0-9A-F]{2}>")
UNSPACED_BYTES = 3_000_000  # in text without spaces hardly a word repeats, and the trainer takes 100 bytes for each
SPECIAL_IDS = 2  # mask and end-of-text
SMALLEST_BPE = 256 + SPECIAL_IDS
# What merges never cross. It splits as GPT-2 does, except that a word goes on through combining marks (the vowels of
# Indic scripts, Thai and Arabic) and zero-width joiners.
WORDS = r"'(?:[stmd]|re|ve|ll)| ?\p{L}[\p{L}\p{M}\x{200C}\x{200D}]*| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _bytes_of(token: str) -> bytes:
    """Of a byte-level token, or of a SentencePiece byte such as <0xE6>."""
    return bytes.fromhex(token[3:5]) if _BYTE.fullmatch(token) else bytes(_BYTES.get(one, 32) for one in token)


class Tokenizer:
    """A `tokenizers.Tokenizer` that adds nothing to a text and never finds a special token in one.

    A mask or end-of-text id that is not given is appended to the vocabulary, in that order. `reserved` lists further
    special ids. A `closed` tokenizer has one token for each character, and refuses every other character.
    `template` is its chat template, and by default our plain one.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        name: str,
        *,
        mask_id: int | None = None,
        eos_id: int | None = None,
        pad_id: int | None = None,
        unk_id: int | None = None,
        reserved: Iterable[int] = (),
        closed: bool = False,
        template: ChatTemplate | None = None,
    ) -> None:
        spec = json.loads(backend.to_str())
        spec.update(truncation=None, padding=None, post_processor=None)
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        self.name = name
        self._spec = json.dumps(spec)
        self._backend = backend
        self._vocabulary = backend.get_vocab(with_added_tokens=True)
        self._closed = closed
        self._encoders: dict[bool, tokenizers.Tokenizer] = {}
        self.template = template or PLAIN
        decoder = spec["decoder"] or {}
        self._continuation = decoder["prefix"] if decoder.get("type") == "WordPiece" else ""

        self._known = max(self._vocabulary.values()) + 1
        self.mask_id: int = self._known if mask_id is None else mask_id
        self.eos_id: int = max(self._known, self.mask_id + 1) if eos_id is None else eos_id
        self.pad_id: int = self.eos_id if pad_id is None else pad_id
        self.vocab_size: int = max(self._known, self.mask_id + 1, self.eos_id + 1)
        self.ends: tuple[int, ...] = (self.eos_id,)  # what ends a text; a chat model has more, such as its end of turn
        if unk_id is None:
            unk_id = spec["model"].get("unk_id", self._vocabulary.get(spec["model"].get("unk_token")))
        # GPT-2 names its end-of-text token as the unknown one, which its byte-level model never needs.
        self.unk_id: int | None = None if unk_id in (self.mask_id, self.eos_id) else unk_id
        flagged = (token["id"] for token in spec["added_tokens"] if token["special"])
        named = (self.mask_id, self.eos_id, self.pad_id, self.unk_id)
        self._reserved = frozenset(token for token in (*reserved, *flagged, *named) if token is not None)
        self._silent = self._reserved - {self.unk_id}

    @classmethod
    def from_pretrained(cls, name: str, revision: str | None = None) -> "Tokenizer":
        """The tokenizer of a hub id or a folder. Loads no weights and runs no remote code."""
        return load_separators(name, revision).declared

    @classmethod
    def from_transformers(cls, loaded: Any, name: str, mask_id: int | None = None) -> "Tokenizer":
        mask_id = loaded.mask_token_id if mask_id is None else mask_id
        eos_id = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
        ids = {"mask_id": mask_id, "eos_id": eos_id, "pad_id": loaded.pad_token_id, "unk_id": loaded.unk_token_id}
        return cls(loaded.backend_tokenizer, name, **ids, reserved=loaded.all_special_ids, template=template_of(loaded))

    def state(self) -> dict[str, Any]:
        """Plain values from which `from_state` rebuilds this tokenizer."""
        public = {key: getattr(self, key) for key in ("name", "mask_id", "eos_id", "pad_id", "unk_id", "template")}
        return {"backend": self._spec, **public, "reserved": sorted(self._reserved), "closed": self._closed}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Tokenizer":
        if spelling := dict(state.get("spelling", {})):
            return lookup("puzzle", spelling.pop("puzzle"))().fixed_spelling(**spelling)
        values = dict(state)
        return cls(tokenizers.Tokenizer.from_str(values.pop("backend")), **values)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers whose ids mean the same, whether or not the mask has a spelling."""
        spelled = {token: number for token, number in self._vocabulary.items() if number != self.mask_id}
        return fingerprint(spelled, self.mask_id, self.eos_id)

    @cached_property
    def rules_fingerprint(self) -> str:
        """Equal for two tokenizers that also normalize and split a text in the same way."""
        return fingerprint({key: value for key, value in self.state().items() if key != "template"} | {"name": None})

    @cached_property
    def chat(self) -> Chat:
        return Chat(self, self.template)

    def stop_at_end_of_turn(self) -> None:
        self.ends = tuple(dict.fromkeys([*self.ends, self.chat.end]))

    def can_spell(self, text: str) -> bool:
        return set(text) <= self._vocabulary.keys() if self._closed else self.unk_id not in self.encode(text)

    @property
    def special_tokens(self) -> dict[str, int]:
        """The spelling of each that has one, and its id."""
        return {token: number for token, number in self._vocabulary.items() if number in self._reserved}

    def alias(self, special: str) -> str:
        """A spelling of a special token that no text holds."""
        return f"\U0010fffe{fingerprint(special)}\U0010ffff"

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].ids

    def encode_inside(self, text: str) -> list[int]:
        """The ids of a text that follows other tokens. SentencePiece and WordPiece would start a new word with it."""
        for lead in () if self._closed else "0a.":  # the first of these that stays a token of its own
            before, whole = self.encode(lead), self.encode(lead + text)
            if whole[: len(before)] == before:
                return whole[len(before) :]
        return self.encode(text)

    @cached_property
    def spaced_tokens(self) -> list[int]:
        """The ids whose text begins with a space. There are none unless some token joins a space to a word."""
        ids = sorted(set(self._vocabulary.values()) - self._reserved)
        lead = [] if self._closed else self.encode("a")
        start = self._backend.decode(lead, skip_special_tokens=False) + " "
        texts = self._backend.decode_batch([[*lead, token] for token in ids], skip_special_tokens=False)
        spaced = {token: text for token, text in zip(ids, texts, strict=True) if text.startswith(start)}
        return list(spaced) if any(text != start for text in spaced.values()) else []

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the span of characters behind each."""
        encoding = self.encode_batch([text])[0]
        return encoding.ids, encoding.offsets

    def encode_batch(self, texts: list[str], aliased: bool = False) -> list[tokenizers.Encoding]:
        """With `aliased`, each `alias` becomes its special token. Releases the interpreter lock, for other threads."""
        if aliased not in self._encoders:
            self._encoders[aliased] = self._with_aliases(aliased)
        if self._closed and (unknown := set("".join(texts)) - self._vocabulary.keys()):
            raise UserError(
                f"The '{self.name}' tokenizer has no token for {min(unknown)!r}, which its training text lacks. "
                "Remove that character, or train with the 'bpe' tokenizer, which reads any text."
            )
        fix = "Check that the text is valid Unicode, or use another tokenizer."
        with explained(f"The '{self.name}' tokenizer cannot encode the text", fix):
            return self._encoders[aliased].encode_batch(texts, add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.pieces(ids))

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """The text that each id adds. End-of-text is a newline, and other special ids but unknown add nothing."""
        tokens = [int(token) for token in ids]
        pieces = ["\n" if token == self.eos_id else "" for token in tokens]
        for _, run in groupby(enumerate(tokens), lambda pair: pair[1] == self.eos_id):
            kept = {at: token for at, token in run if 0 <= token < self._known and token not in self._silent}
            for place, piece in zip(kept, self._spell(list(kept.values())), strict=True):
                pieces[place] = piece
        return pieces

    def finished_pieces(self, ids: list[int]) -> list[str]:
        """`pieces`, without a last character of which only the first bytes are there."""
        pieces = self.pieces(ids)
        if not (pieces and pieces[-1].endswith(REPLACEMENT)):
            return pieces
        tokens = [self._backend.id_to_token(token) or " " for token in ids[-3:]]
        reader = codecs.getincrementaldecoder("utf-8")("replace")
        reader.decode(b"".join(map(_bytes_of, tokens)))
        if waiting := len(reader.getstate()[0]):  # bytes that are neither invalid nor those of U+FFFD itself
            if _BYTE.fullmatch(tokens[-1]):  # a token each, whose decoder spoils the bytes before them too
                return self.pieces(ids[:-waiting]) + [""] * waiting
            pieces[-1] = pieces[-1].removesuffix(REPLACEMENT)
        return pieces

    def _spell(self, tokens: list[int]) -> list[str]:
        """Decode each token behind its predecessor, which settles spacing, and hold back unfinished characters."""
        pieces = []
        context = pending = shown = 0
        for end in range(1, len(tokens) + 1):
            text = self._text(tokens[context:end])
            finished = text if end == len(tokens) else text.rstrip(REPLACEMENT)
            pieces.append(finished[shown:])
            shown = max(shown, len(finished))
            if finished == text:
                context, pending = pending, end
                shown = len(self._text(tokens[context:end]))
        return pieces

    def _text(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False).removeprefix(self._continuation)

    def _with_aliases(self, are_found: bool) -> tokenizers.Tokenizer:
        """The backend with each special token renamed to its `alias`. Every id stays as it is."""
        spec = json.loads(self._spec)
        hidden = {token: self.alias(token) for token in self.special_tokens}
        for added in spec["added_tokens"]:
            if alias := hidden.get(added["content"]):
                added.update(content=alias, special=True, normalized=are_found and added["normalized"])
        model = spec["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {hidden.get(token, token): number for token, number in model["vocab"].items()}
        else:
            model["vocab"] = [[hidden.get(token, token), score] for token, score in model["vocab"]]
        if model.get("unk_token") in hidden:
            model["unk_token"] = hidden[model["unk_token"]]
        if "merges" in model:
            prefix = model.get("continuing_subword_prefix") or ""
            model["merges"] = [
                [left, right]
                for left, right in model["merges"]
                if left not in hidden and right not in hidden and left + right.removeprefix(prefix) not in hidden
            ]
        encoder = tokenizers.Tokenizer.from_str(json.dumps(spec))
        encoder.encode_special_tokens = not are_found
        return encoder


def _with_backend(esm: Any) -> Any:
    """ESM's tokenizer is plain Python. It finds its tokens anywhere in a text, and drops spaces."""
    from transformers import PreTrainedTokenizerFast

    vocabulary = esm.get_vocab()
    letters = sorted(vocabulary.keys() - set(esm.all_special_tokens), key=lambda token: (-len(token), token))
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, esm.unk_token))
    finder = pre_tokenizers.Split(tokenizers.Regex("|".join(map(re.escape, letters))), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), finder])
    backend.decoder = decoders.Fuse()
    around = [(token, vocabulary[token]) for token in (esm.cls_token, esm.eos_token) if token]
    single = [token for token in (esm.cls_token, "$A", esm.eos_token) if token]
    backend.post_processor = tokenizers.processors.TemplateProcessing(single=single, special_tokens=around)
    longest = esm.model_max_length
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=longest, **esm.special_tokens_map)


def load_transformers_tokenizer(name: str, revision: str | None, fix: str, kind: str = "AutoTokenizer") -> Any:
    """`kind` names a class of transformers, and `fix` is the advice for files that are missing or damaged."""
    import transformers

    location = str(Path(name).expanduser()) if name.startswith("~") else name
    with explained(f"Cannot load the tokenizer of '{name}'", fix):
        loaded = getattr(transformers, kind).from_pretrained(location, revision=revision, trust_remote_code=False)
    loaded = _with_backend(loaded) if type(loaded).__name__ == "EsmTokenizer" else loaded
    require(
        hasattr(loaded, "backend_tokenizer"),
        f"The tokenizer of '{name}' is a {type(loaded).__name__}, which the tokenizers library cannot run. Use a model "
        "or a tokenizer that has a tokenizer.json. A new model can also train with tokenizer.name=bpe or chars.",
    )
    # From a folder without tokenizer files, transformers builds a vocabulary of special tokens alone.
    require(len(loaded) > len(loaded.get_added_vocab()), f"'{name}' holds no tokenizer files. {fix}")
    return loaded


class Separators(NamedTuple):
    """One tokenizer with each choice of end-of-text. For most tokenizers the two are the same.

    Qwen3-Embedding's names 151645 as its EOS, but appends 151643 to every text. The latter is what the encoder reads
    at a text's end, and what separates documents in the CCDD authors' code.
    """

    appended: Tokenizer  # what the tokenizer's own pipeline appends to a text, else as `declared`
    declared: Tokenizer  # its EOS, else its SEP, else a new id


def load_separators(name: str, revision: str | None = None) -> Separators:
    fix = "Give a hub id that this machine can reach, a folder saved with save_pretrained, 'bpe' or 'chars'."
    return separators(load_transformers_tokenizer(name, revision, fix), name)


def separators(loaded: Any, name: str) -> Separators:
    """`loaded` is a tokenizer of transformers."""
    declared = Tokenizer.from_transformers(loaded, name)
    encoding = loaded("a", return_special_tokens_mask=True)
    added = encoding["special_tokens_mask"]
    appended = encoding["input_ids"][len(added) - added[::-1].index(0) :] if 0 in added else []
    if not appended or declared.eos_id in appended or declared.eos_id >= len(loaded):
        return Separators(declared, declared)
    return Separators(Tokenizer.from_state({**declared.state(), "eos_id": appended[0]}), declared)


def _within_memory(texts: Iterable[str]) -> Iterator[str]:
    """Without whatever exceeds `UNSPACED_BYTES` of the texts that have less than one space in 30 characters."""
    unspaced = 0
    for text in texts:
        if 30 * text.count(" ") >= len(text) or (unspaced := unspaced + len(text.encode())) <= UNSPACED_BYTES:
            yield text


def fit_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Byte-level, so that it reads any text without loss. A small corpus may give fewer than `vocab_size` ids."""
    require(
        vocab_size >= SMALLEST_BPE,
        f"The 'bpe' tokenizer needs an id for each byte, so vocab_size={vocab_size} is too small. "
        f"Set it to {SMALLEST_BPE} or more.",
    )
    backend = tokenizers.Tokenizer(models.BPE())
    words = pre_tokenizers.Split(tokenizers.Regex(WORDS), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([words, as_bytes]), decoders.ByteLevel()
    size, alphabet = vocab_size - SPECIAL_IDS, as_bytes.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, min_frequency=2, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(list(_within_memory(texts)), trainer)
    return Tokenizer(backend, "bpe")


def fit_chars(texts: Iterable[str]) -> Tokenizer:
    seen = set(chain.from_iterable(texts))
    backend = tokenizers.Tokenizer(models.BPE({character: i for i, character in enumerate(sorted(seen))}, []))
    backend.decoder = decoders.Fuse()
    return Tokenizer(backend, "chars", closed=True)
