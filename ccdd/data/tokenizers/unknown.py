"""The warning about text that a tokenizer has no tokens for."""

from typing import Any


def unknown_tokens(info: dict[str, Any]) -> str | None:
    """What a prepared split's `info` says of them, if it has any."""
    unknown, tokens = info["unknown_tokens"], info["tokens"]
    if not unknown:
        return None
    return (
        f"{unknown:,} of the {tokens:,} tokens ({100 * unknown / tokens:.3g}%) in the {info['split']} split of "
        f"{info['source']} are unknown to the tokenizer {info['tokenizer']}. They all become one token, so ppl_bound "
        "and bits_per_byte are of an easier text, and cannot be compared with another tokenizer's.\n"
        "Train with tokenizer.name=bpe, which reads any text, or with an encoder.name that knows this language."
    )
