"""Generated stories in which a hero, an animal, its colour, an object and a place recur.

A story is one choice of that cast and, for each sentence, one form with its free words. Different choices give
different texts and all are equally likely, so the entropy is the logarithm of their number.
"""

import re
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.common.storage import fingerprint
from ccdd.data.corpus import Corpus, Language, SplitName
from ccdd.data.synthetic.languages import GeneratedSource

SENTENCE_TOKENS = 8


def _lists(**lists: str) -> dict[str, list[str]]:
    return {name.upper(): words.split() for name, words in lists.items()}


HEROES = _lists(
    she="Anna Mary Emma Lucy Sarah Alice Laura Kate",
    he="Tom Jack Peter David Henry Sam Paul George",
)
PRONOUNS = {"SHE": {"HE": "she", "HIM": "her", "HIS": "her"}, "HE": {"HE": "he", "HIM": "him", "HIS": "his"}}
CAST = {
    "HERO": HEROES["SHE"] + HEROES["HE"],
    **_lists(
        animal="cat dog fox horse rabbit goat mouse duck pig bear",
        colour="black white brown grey red golden",
        object="key ring coin book lamp bell map cup box hat",
        place="forest river village castle lake market farm bridge beach garden",
    ),
}
FREE = _lists(
    lived="lived worked stayed",
    near="near beside behind",
    season="spring summer autumn winter",
    moved="moved walked came",
    had="had met saw",
    size="small big young tiny gentle clever",
    followed="followed led",
    time="morning evening night day",
    found="found bought won",
    quality="strange heavy beautiful magic",
    relative="mother father sister brother friend",
    ran="ran jumped danced wandered",
    around="around past toward",
    landmark="tree fence house",
    gladly="quickly slowly quietly happily",
    then="then later soon",
    away="away outside home",
    hid="hid put left",
    under="under beside behind",
    furniture="bed table chair",
    cleaned="cleaned lifted studied",
    wanted="wanted ate stole",
    fresh="fresh warm sweet",
    food="bread cheese corn cake rice",
    very="very rather so",
    weather="cold dark quiet bright",
    many="many some few",
    people="children farmers soldiers",
    visited="visited passed reached",
    kept="kept shared guarded",
    thanked="thanked hugged called",
)
# The forms of each sentence. Every form of the sentence that introduces a member of the cast names that member.
OPENING = [
    ["once , HERO LIVED NEAR the PLACE .", "one SEASON HERO MOVED to the PLACE ."],
    ["HE HAD a SIZE COLOUR ANIMAL there .", "a SIZE COLOUR ANIMAL FOLLOWED HIM home ."],
    ["one TIME HE FOUND a QUALITY OBJECT .", "HIS RELATIVE gave HIM a QUALITY OBJECT ."],
]
REPEATING = [
    ["the ANIMAL RAN GLADLY AROUND the LANDMARK .", "THEN , the ANIMAL RAN AWAY GLADLY ."],
    ["HERO HID the OBJECT UNDER a FURNITURE .", "THEN , HERO CLEANED the OBJECT GLADLY ."],
    ["HIS COLOUR ANIMAL WANTED some FRESH FOOD .", "HE fed the COLOUR ANIMAL some FOOD ."],
    ["the PLACE was VERY WEATHER that TIME .", "MANY PEOPLE VISITED the PLACE that TIME ."],
    ["THEN , HERO THANKED HIS COLOUR ANIMAL .", "HERO and HIS RELATIVE KEPT the OBJECT ."],
]


def _pronouns(hero: str) -> dict[str, str]:
    return PRONOUNS["SHE" if hero in HEROES["SHE"] else "HE"]


class Stories(Language):
    """All stories of a given number of sentences."""

    def __init__(self, sentences: int) -> None:
        plan = (OPENING + REPEATING * (sentences // len(REPEATING) + 1))[:sentences]
        self.forms = [[form.split() for form in forms] for forms in plan]
        self.counts = [
            [prod(len(FREE[slot]) for slot in form if slot in FREE) for form in forms] for forms in self.forms
        ]
        self.cast = [role for role in CAST if any(role in forms[0] for forms in self.forms)]
        self.size = prod(len(CAST[role]) for role in self.cast) * prod(sum(counts) for counts in self.counts)

    def text(self, number: int) -> str:
        """Story `number` of `size`, whose choices are the digits of that number in a mixed radix."""
        cast = {}
        for role in self.cast:
            number, digit = divmod(number, len(CAST[role]))
            cast[role] = CAST[role][digit]
        cast |= _pronouns(cast["HERO"])
        sentences = []
        for forms, counts in zip(self.forms, self.counts, strict=True):
            number, choice = divmod(number, sum(counts))
            form = 0
            while choice >= counts[form]:
                choice -= counts[form]
                form += 1
            words = []
            for slot in forms[form]:
                if slot in FREE:
                    choice, digit = divmod(choice, len(FREE[slot]))
                    words.append(FREE[slot][digit])
                else:
                    words.append(cast.get(slot, slot))
            sentence = " ".join(words).replace(" ,", ",").replace(" .", ".")
            sentences.append(sentence[0].upper() + sentence[1:])
        return " ".join(sentences)

    def canonical(self, text: str) -> str:
        return re.sub(r" *([.,]) *", r"\1 ", text.lower()).rstrip()

    def is_valid(self, text: str) -> bool:
        words = self.canonical(text).replace(",", " ,").replace(".", " .").split(" ")
        if len(words) != SENTENCE_TOKENS * len(self.forms):
            return False
        cast: dict[str, str] = {}
        for place, forms in enumerate(self.forms):
            sentence = words[SENTENCE_TOKENS * place : SENTENCE_TOKENS * (place + 1)]
            readings = [found for form in forms if (found := _read(form, sentence, cast)) is not None]
            if not readings:
                return False
            cast = readings[0]
        return True


def _read(form: list[str], words: list[str], known: dict[str, str]) -> dict[str, str] | None:
    """The cast after a sentence, or None if it is not of this form or contradicts what is known."""
    cast = dict(known)
    for slot, word in zip(form, words, strict=True):
        if slot in CAST and slot not in cast:
            if word not in (choice.lower() for choice in CAST[slot]):
                return None
            cast[slot] = word
            if slot == "HERO":
                cast |= _pronouns(word.capitalize())
        elif word not in FREE.get(slot, [cast.get(slot, slot)]):
            return None
    return cast


@register("source", "stories")
@dataclass
class StoriesSource(GeneratedSource):
    def language(self, seq_len: int) -> Stories:
        require(
            seq_len >= SENTENCE_TOKENS,
            f"A sentence of data=stories has {SENTENCE_TOKENS} tokens, but seq_len is {seq_len}. Raise seq_len.",
        )
        return Stories(seq_len // SENTENCE_TOKENS)

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        language = self.language(seq_len)
        grammar = fingerprint(language.forms, CAST, FREE, HEROES, PRONOUNS)
        return self.drawn("stories", grammar, split, lambda random: language.text(random.randrange(language.size)))

    def tokenizer_corpus(self, seq_len: int, cache: Path) -> Corpus:
        """Enough training stories to hold every word, however small `train_size` is."""
        return replace(self, train_size=2_000).corpus("train", seq_len, cache)
