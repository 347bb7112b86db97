"""Common English words by category, for generated tasks. No word is in two lists."""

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
