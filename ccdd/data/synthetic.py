"""Generated corpora: Sudoku grids, random words and stories, whose entropy is known, and few-shot prompts."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations
from math import prod
from pathlib import Path
from random import Random
from typing import Any

from ccdd.common.errors import require
from ccdd.common.registry import register
from ccdd.common.storage import fingerprint
from ccdd.data.corpus import Corpus, Count, Language, Record, Source, SplitName, Whole

CELLS = 16
WORDS = ("cat", "river", "green", "seven", "house", "music", "bread", "cold")


@dataclass
class GeneratedSource(Source):
    train_size: Count = 20_000  # training documents
    valid_size: Count = 1_000  # validation documents
    seed: Whole = 0  # chooses the documents; the run's seed only orders them

    def drawn(self, description: str, grammar: Any, split: SplitName, draw: Callable[[Random], str]) -> Corpus:
        """`grammar` is JSON values that change whenever `draw` does."""
        size = self.train_size if split == "train" else self.valid_size

        def records() -> Iterator[Record]:
            random = Random(f"{split} {self.seed}")
            return (Record(draw(random)) for _ in range(size))

        return Corpus(description, [self.kind, grammar, split, size, self.seed], records)


@cache
def all_grids() -> tuple[str, ...]:
    """Each grid as its 16 digits, row by row, in ascending order."""
    rows = ["".join(row) for row in permutations("1234")]
    bands = [top + bottom for top in rows for bottom in rows if len(set(top[:2] + bottom[:2])) == 4]
    grids = (upper + lower for upper in bands for lower in bands)
    return tuple(grid for grid in grids if all(len(set(grid[column::4])) == 4 for column in range(4)))


class Grids(Language):
    def __init__(self) -> None:
        self.texts = frozenset(all_grids())
        self.size = len(self.texts)

    def canonical(self, text: str) -> str:
        return text.rstrip().replace(" ", "")

    def is_valid(self, text: str) -> bool:
        return self.canonical(text) in self.texts


@register("source", "grids")
@dataclass
class GridsSource(Source):
    """The 288 grids are few enough to compare a sampler with, text by text."""

    default_tokenizer = "chars"

    def language(self, seq_len: int) -> Grids:
        require(seq_len >= CELLS, f"A grid has {CELLS} digits, but seq_len is {seq_len}. Set seq_len={CELLS}.")
        return Grids()

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        texts = sorted(self.language(seq_len).texts)
        return Corpus("grids", [self.kind, texts], lambda: map(Record, texts))


class RandomWords(Language):
    def __init__(self, length: int) -> None:
        self.length, self.size = length, len(WORDS) ** length

    def canonical(self, text: str) -> str:
        return " ".join(text.split())

    def is_valid(self, text: str) -> bool:
        return len(words := text.split()) == self.length and set(words) <= set(WORDS)


@register("source", "random")
@dataclass
class RandomSource(GeneratedSource):
    """No model can have a perplexity below the number of words, so this text exposes leaks."""

    train_size: Count = 4_000
    valid_size: Count = 500

    def language(self, seq_len: int) -> RandomWords:
        return RandomWords(seq_len)

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        def draw(random: Random) -> str:
            """The first word has its space too, so that a word is the same token at every position."""
            return "".join(f" {word}" for word in random.choices(WORDS, k=seq_len))

        return self.drawn("random words", [WORDS, seq_len], split, draw)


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
    """All stories of so many sentences, in which a hero, an animal, its colour, an object and a place recur.

    A story is one choice of that cast and, for each sentence, one form with its free words. Different choices give
    different texts and all are equally likely, so the entropy is the logarithm of their number.
    """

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


# Common English words by category. No word is in two lists.
CATEGORIES = {
    name: tuple(words.split())
    for name, words in {
        "animal": """dog cat horse cow sheep goat pig lion tiger bear wolf fox deer rabbit mouse rat monkey elephant
            camel donkey eagle owl duck goose swan shark whale dolphin frog snake lizard turtle spider bee ant crab
            otter badger giraffe penguin squirrel leopard parrot sparrow beaver hamster walrus falcon""",
        "colour": """red blue green yellow purple pink brown black white grey violet indigo crimson scarlet maroon
            beige teal turquoise magenta cyan amber ivory navy tan lilac mauve azure khaki ochre sepia golden silver""",
        "country": """France Spain Italy Germany Poland Sweden Norway Finland Denmark Ireland Portugal Greece Austria
            Hungary Romania Russia China Japan India Nepal Vietnam Thailand Iran Iraq Egypt Kenya Nigeria Ghana Morocco
            Canada Mexico Brazil Peru Chile Argentina Cuba Australia Belgium Ukraine Pakistan""",
        "fruit": """apple pear banana grape cherry mango melon papaya apricot fig lemon kiwi guava coconut pineapple
            raspberry blueberry strawberry blackberry cranberry nectarine tangerine pomegranate lychee quince peach
            plum grapefruit watermelon currant""",
        "profession": """doctor nurse teacher lawyer farmer baker butcher pilot sailor soldier dentist surgeon plumber
            carpenter painter singer actor writer waiter driver banker judge tailor barber chemist engineer architect
            librarian mechanic journalist cashier miner editor florist""",
        "verb": """eat drink write sing swim climb speak listen think forget remember bring carry choose explain decide
            arrive enter follow borrow teach learn destroy discover invite obey prefer receive sell send spend
            understand wander believe become grow hear ignore""",
    }.items()
}
_OTHERS = """
    table window river mountain garden kitchen bottle pencil mirror ladder bridge castle forest island valley ocean
    desert village market school hospital library museum engine rocket ticket basket blanket pillow candle hammer
    needle button pocket jacket helmet umbrella guitar violin piano trumpet camera letter number circle square
    winter summer morning evening shadow thunder rainbow cloud storm snow ice sun moon star sky sea road door key
    cup box map hat bed pen egg oil tea jam ink net toy van web yard quilt queen king unit vase wheel yarn quiet
    happy angry gentle narrow heavy empty early rapid useful honest eager urgent jolly ugly odd young
"""
OTHER_WORDS = tuple(_OTHERS.split())
SCHEMES = (("No", "Yes"), ("Foo", "Bar"), ("A", "B"))
TWO_KINDS = ("animal", "country")
SEPARATOR = "\n\n"


def about_text(*texts: str) -> str:
    if len(texts) == 1:
        return f"Text: '{texts[0]}'"
    return "\n".join(f"Sentence {number}: '{text}'" for number, text in enumerate(texts, 1))


def bracketed(label: str, cue: str = "Label") -> str:
    """Inside brackets, a label is the same token whatever a tokenizer does with spaces."""
    return f"{cue}:[{label}]"


@register("source", "few_shot")
@dataclass
class FewShotSource(GeneratedSource):
    """Each document labels animals and countries by one scheme, either way round, which only its examples reveal."""

    valid_size: Count = 200
    layout = "packed"

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        words = [CATEGORIES[kind] for kind in TWO_KINDS]

        def draw(random: Random) -> str:
            labels, kinds = random.sample(random.choice(SCHEMES), 2), random.choices((0, 1), k=random.randint(6, 24))
            return SEPARATOR.join(f"{about_text(random.choice(words[k]))}\n{bracketed(labels[k])}" for k in kinds)

        return self.drawn("few-shot prompts", [SCHEMES, words], split, draw)
