"""The products, and the goals that shoppers are given."""

import itertools
import json
import random
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from agentrl_envs.common import SetupError
from agentrl_envs.ranking import Bm25


class Product(NamedTuple):
    asin: str
    title: str
    description: str
    bullets: list[str]
    price_text: str
    price: float
    query: str
    categories: str
    options: dict[str, list[str]]
    attributes: list[str]


class Goal(NamedTuple):
    asin: str
    instruction: str
    attributes: list[str]
    options: dict[str, str] | list[str]  # by name if synthetic, values alone if a person wrote the goal
    price_cap: float


def _read(folder: Path, name: str) -> Any:
    try:
        return json.loads((folder / name).read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(
            f"cannot read {folder / name} ({error}); in a clone of github.com/princeton-nlp/WebShop, "
            "run ./setup.sh -d small (or -d all), and point env.args.data at its data folder"
        ) from error


def _product(record: dict[str, Any], attributes: list[str], rng: random.Random) -> Product:
    amounts = [float(re.sub(r"[^\d.]", "", part)) for part in (record.get("pricing") or "").split("$")[1:3]] or [100.0]
    options = {
        name.lower(): [choice["value"].strip().replace("/", " | ").lower() for choice in choices]
        for name, choices in (record.get("customization_options") or {}).items()
        if choices is not None
    }
    bullets = record["small_description"]
    return Product(
        asin=record["asin"],
        title=record["name"],
        description=record["full_description"],
        bullets=bullets if isinstance(bullets, list) else [bullets],
        price_text=" to ".join(f"${amount}" for amount in amounts),
        price=rng.uniform(*amounts) if len(amounts) == 2 else amounts[0],
        query=record["query"].lower().strip(),
        categories=record["product_category"],
        options=options,
        attributes=attributes,
    )


class Catalog:
    """Prices within a range and price caps come from a fixed seed, so goals are the same in every run."""

    def __init__(self, folder: Path, full: bool, human: bool) -> None:
        suffix, self._rng = "" if full else "_1000", random.Random(0)
        notes = _read(folder, f"items_ins_v2{suffix}.json")
        self.products: dict[str, Product] = {}
        for record in _read(folder, f"items_shuffle{suffix}.json"):
            if (asin := record["asin"]) != "nan" and len(asin) <= 10 and asin not in self.products:
                self.products[asin] = _product(record, notes.get(asin, {}).get("attributes", []), self._rng)
        self.goals = list(self._human(_read(folder, "items_human_ins.json")) if human else self._synthetic(notes))
        random.Random(233).shuffle(self.goals)

    def _cap(self, product: Product) -> tuple[float, str]:
        above = [cap for cap in range(10, 1000, 10) if cap > product.price][:4]
        if len(above) < 2:
            return 1_000_000, ""
        cap = max(self._rng.sample(above, 2))
        return cap, f", and price lower than {cap:.2f} dollars"

    def _synthetic(self, notes: dict[str, Any]) -> Iterator[Goal]:
        for asin, product in self.products.items():
            if (note := notes.get(asin, {})).get("instruction"):
                (cap, phrase), names = self._cap(product), sorted(product.options)
                for values in itertools.product(*(product.options[name] for name in names)):
                    options = dict(zip(names, values, strict=True))
                    wanted = " with " * bool(options) + ", and ".join(f"{name}: {x}" for name, x in options.items())
                    yield Goal(
                        asin, note["instruction"] + wanted + phrase, note["instruction_attributes"], options, cap
                    )

    def _human(self, written: dict[str, Any]) -> Iterator[Goal]:
        for asin, product in self.products.items():
            for entry in (entry for entry in written.get(asin, ()) if entry["instruction_attributes"]):
                cap, phrase = self._cap(product)
                wanted = entry["instruction_attributes"], entry["instruction_options"]
                yield Goal(asin, entry["instruction"].strip(".") + phrase, *wanted, cap)

    @cached_property
    def index(self) -> tuple[list[str], Bm25]:
        def text(x: Product) -> str:
            options = (f"{name}: {', '.join(values)}" for name, values in x.options.items())
            return " ".join([x.title, x.description, *x.bullets[:1], *options]).lower()

        return list(self.products), Bm25([text(product) for product in self.products.values()])

    def search(self, query: str, count: int) -> list[str]:
        asins, ranker = self.index
        return [asins[place] for place in ranker.search(query, count)]


load = lru_cache(maxsize=1)(Catalog)
