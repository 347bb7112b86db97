"""`prompt_file`: prompts from files in any form that `data=text` reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from ccdd.common.errors import require
from ccdd.data.sources.columns import Columns, listed, matching
from ccdd.data.sources.errors import ReadError, advising, warn_once
from ccdd.data.sources.files import absolute, find_files
from ccdd.data.sources.readers import FileOptions, checked_encoding, format_of, read_whole

NAMES = ("text", "prompt", "question")
MAX_BYTES = 2**28  # of a prompt, or of a file that is one JSON list


@dataclass(frozen=True)
class _PromptColumn(Columns):
    """The first of `NAMES` that a table has, with its text as written."""

    def find(self, available: Sequence[str], place: str) -> Sequence[int | None]:
        present = [name for name in NAMES if matching(name, available)]
        if not present:
            raise ReadError(f"{place} has no column 'prompt'. It has: {listed(available)}. Give one of them that name.")
        if len(present) > 1:
            warn_once(f"prompt_file has the columns {listed(present)}. The prompts are taken from {present[0]!r}.")
        return Columns({"column": present[0]}, self.max_record_bytes).find(available, place)

    def document(self, text: str) -> str:
        return text


def read_prompts(location: str, encoding: str = "utf-8") -> list[str]:
    """From a file, a folder or a glob. Blank prompts are left out."""
    column = _PromptColumn({"column": "prompt"}, MAX_BYTES)
    with advising({"encoding": "encoding"}):
        checked_encoding(encoding)
        prompts = [
            record.text
            for file in find_files([absolute(location)], "prompt_file")
            for record in read_whole(file, FileOptions(format_of(file.name), column, encoding))
        ]
    require(prompts, f"prompt_file: {location} holds no prompts. Write one on each line.")
    return prompts
