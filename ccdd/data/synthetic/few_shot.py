"""The form of a few-shot prompt, and a generated corpus of them, on which a small model can learn in context."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

from ccdd.common.registry import register
from ccdd.data.corpus import Corpus, Count, Layout, SplitName
from ccdd.data.synthetic.languages import GeneratedSource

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

    @property
    def layout(self) -> Layout:
        return "packed"

    def corpus(self, split: SplitName, seq_len: int, cache: Path) -> Corpus:
        words = [CATEGORIES[kind] for kind in TWO_KINDS]

        def draw(random: Random) -> str:
            labels, kinds = random.sample(random.choice(SCHEMES), 2), random.choices((0, 1), k=random.randint(6, 24))
            return SEPARATOR.join(f"{about_text(random.choice(words[k]))}\n{bracketed(labels[k])}" for k in kinds)

        return self.drawn("few-shot prompts", [SCHEMES, words], split, draw)
