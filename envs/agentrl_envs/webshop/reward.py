"""WebShop's score of a purchase: `type factor * (attributes met + options met + price met) / (their count)`."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from agentrl_envs.common import SetupError
from agentrl_envs.webshop.catalog import Goal, Product

Nouns = Callable[[str], Sequence[str]]

# The words that WebShop's rule reduces an option to: the first that it contains, even inside another word.
_COLOURS = """
alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy camel camo
caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream crystal
dark denim eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather indigo ivory
ivy khaki lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom
mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand sapphire
seashell silver skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white
wine yellow
"""


def title_words(title: str) -> list[str]:
    """Every word, in place of the nouns, for which WebShop needs a tagger."""
    return re.findall(r"\w+", title.lower())


@cache
def _tagger() -> Any:
    try:
        import spacy

        return spacy.load("en_core_web_sm")
    except (ImportError, OSError) as error:
        raise SetupError("spaCy's model is missing; run: pip install spacy && spacy download en_core_web_sm") from error


def spacy_nouns(title: str) -> list[str]:
    """The nouns as WebShop finds them."""
    return [word.text.lower() for word in _tagger()(title) if word.pos_ in ("NOUN", "PROPN")]


def colour(value: str) -> str:
    return next((word for word in _COLOURS.split() if word in value), value)


def matches(a: str, b: str) -> bool:
    from rapidfuzz import fuzz, utils

    plain = (utils.default_process(text.encode("ascii", "ignore").decode()) for text in (a, b))
    return round(fuzz.token_set_ratio(*plain)) > 85


def wanted_options(goal: Goal) -> list[str]:
    if isinstance(goal.options, list):
        return list(map(colour, goal.options))
    return [value if value in _COLOURS.split() else f"{name} {value}" for name, value in goal.options.items()]


def _type_factor(bought: Product, target: Product, nouns: Nouns) -> float:
    wanted = nouns(target.title)
    overlap = len(set(wanted) & set(nouns(bought.title))) / len(wanted) if wanted else 0.2
    if overlap < 0.1:
        return 0.1 if overlap else 0.0
    levels = [{level.strip() for level in x.categories.split("\u203a")} for x in (bought, target)]
    return 1.0 if overlap > 0.2 or bought.query == target.query or len(levels[0] & levels[1]) >= 2 else 0.5


def score(goal: Goal, target: Product, bought: Product, chosen: Mapping[str, str], nouns: Nouns) -> float:
    texts = [text.lower() for text in (bought.title, " ".join(bought.bullets), bought.description)]
    met = [
        *(
            any(matches(x, own) for own in bought.attributes) or any(x in text for text in texts)
            for x in goal.attributes
        ),
        *(any(matches(x, colour(value)) for value in chosen.values()) for x in wanted_options(goal)),
        bought.price <= goal.price_cap,
    ]
    return _type_factor(bought, target, nouns) * sum(met) / len(met)
