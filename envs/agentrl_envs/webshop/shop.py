"""The shop's pages, and moving between them."""

import json
import re
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import NonNegativeInt

from agentrl_envs import Info, Step
from agentrl_envs.common import PAPER_PROMPT, Options, SetupError, choose, of_split, paper_turn, require, split_of
from agentrl_envs.webshop import catalog, reward
from agentrl_envs.webshop.catalog import Catalog, Goal

_RESULTS, _PER_PAGE, _TEST_GOALS = 50, 10, 500
_TABS = "Description", "Features", "Reviews"
_RECEIPT = (
    "Thank you for shopping with us!|Your code:|None|(Paste it in your MTurk interface.)|Purchased|asin|{asin}|options|"
    "{options}|attrs|None|category|None|query|None|product category|None|Target|asin|options|attrs|price upper|"
    "instuction text|category|product category|query|Goal|None|Reward|Your score (min 0.0, max 1.0)|{score}|"
    "Reward Details|None"
).replace("|", " [SEP] ")


class Page(NamedTuple):
    results: tuple[str, ...] | None = None  # None on the start page
    number: int = 1
    asin: str | None = None
    tab: str | None = None
    chosen: tuple[tuple[str, str], ...] = ()


@lru_cache(maxsize=2)
def _splits(shop: Catalog, by: str, dev_goals: int) -> dict[str, list[Goal]]:
    if by == "index":
        cut = _TEST_GOALS + dev_goals
        return {"train": shop.goals[cut:], "dev": shop.goals[_TEST_GOALS:cut], "test": shop.goals[:_TEST_GOALS]}
    parts = {asin: {0: "test", 1: "dev"}.get(zlib.crc32(asin.encode()) % 10, "train") for asin in shop.products}
    return {split: [goal for goal in shop.goals if parts[goal.asin] == split] for split in ("train", "dev", "test")}


class WebShop:
    """The reward is the purchase's score, or without `partial_credit` only a full one.

    `ranker(query, count)` returns asins, and `nouns(title)` its nouns. Splitting by "index" is what the papers do; with
    synthetic goals, it tests on products that were trained on.
    """

    def __init__(
        self,
        data: str = "~/.cache/webshop",
        products: Literal["small", "all"] = "small",
        goals: Literal["synthetic", "human"] = "synthetic",
        split_by: Literal["product", "index"] = "product",
        dev_goals: NonNegativeInt = 1000,
        partial_credit: bool = True,
        ranker: Callable[[str, int], Sequence[str]] | None = None,
        nouns: reward.Nouns = reward.title_words,
    ) -> None:
        require("webshop", "rapidfuzz", "bm25s", "Stemmer")
        self.catalog = catalog.load(Path(data).expanduser(), products == "all", goals == "human")
        self._goals, self._partial_credit = _splits(self.catalog, split_by, dev_goals), partial_credit
        self._rank, self._nouns = ranker or self.catalog.search, nouns
        actions = '{{ actions | join(", ") or "search[your query]" }}'
        self.prompt = {"turn": paper_turn("You are an agent that shops on a website.", actions), **PAPER_PROMPT}

    def num_tasks(self, split: str) -> int:
        if not of_split(self._goals, split):
            raise SetupError(f"the {split} split has none of the {len(self.catalog.goals)} goals")
        return len(self._goals[split])

    def start(self) -> None:
        """Index the products, and load any tagger, before a step is timed."""
        self._rank("shoes", 1)
        self._nouns("shoes")

    def reset(self, *, seed: int = 0, options: Options = None) -> tuple[str, Info]:
        text, info = self.restore((choose(of_split(self._goals, split_of(options)), seed, options), Page()))
        return text, {**info, "goal": self.goal.instruction}

    def snapshot(self) -> tuple[Goal, Page]:
        return self.goal, self.page

    def restore(self, snapshot: tuple[Goal, Page]) -> tuple[str, Info]:
        self.goal, self.page = snapshot
        texts, self._links = self._render()
        text = " [SEP] ".join(filter(None, (text.strip() for text in texts)))
        # The start page lists no actions, since a query is open-ended. The text does not show the options chosen.
        info = {"actions": [f"click[{label}]" for label in self._links], "state": (text, sorted(self.page.chosen))}
        return text, info | {"success": False, "expert_action": self._expert()}

    def step(self, action: str) -> Step:
        verb, argument = (re.findall(r"^(\w+)\[(.+)\]", action.strip().lower(), re.DOTALL) or [("", "")])[0]
        if verb == "search":
            page: Page | None = Page(results=tuple(self._rank(argument, _RESULTS)))
        else:
            page = self._links.get(argument, self.page) if verb == "click" else self.page
        if page is not None:
            text, info = self.restore((self.goal, page))
            return text, 0.0, False, False, info
        products, chosen = self.catalog.products, dict(self.page.chosen)
        score = reward.score(self.goal, products[self.goal.asin], products[str(self.page.asin)], chosen, self._nouns)
        text = _RECEIPT.format(asin=self.page.asin, options=json.dumps(chosen, sort_keys=True), score=score)
        return text, score if self._partial_credit else float(score == 1), True, False, {"success": score == 1}

    def _render(self) -> tuple[list[str], dict[str, Page | None]]:
        """The page's texts, and where each label leads; None is the purchase."""
        page, texts = self.page, ["Instruction:", self.goal.instruction]
        if page.results is None:
            return ["WebShop", *texts, "Search"], {}
        texts.append("Back to Search")
        links: dict[str, Page | None] = {"back to search": Page()}
        if page.asin is None:
            turning = {"< Prev": page.number - 1} if page.number > 1 else {}
            turning["Next >"] = page.number + 1
            listed = [self.catalog.products[asin] for asin in page.results[(page.number - 1) * _PER_PAGE :][:_PER_PAGE]]
            texts += [f"Page {page.number} (Total results: {len(page.results)})", *turning]
            links |= {label.lower(): page._replace(number=number) for label, number in turning.items()}
            links |= {x.asin.lower(): page._replace(asin=x.asin) for x in listed}
            return texts + [text for x in listed for text in (x.asin, x.title, x.price_text)], links
        product = self.catalog.products[page.asin]
        if page.tab:
            shown = {"Description": [product.description], "Features": product.bullets}.get(page.tab, [])
            return [*texts, "< Prev", *shown], links | {"< prev": page._replace(tab=None)}
        links |= {"< prev": Page(page.results, page.number), **{tab.lower(): page._replace(tab=tab) for tab in _TABS}}
        links["buy now"] = None
        for name, values in product.options.items():
            links |= {x: page._replace(chosen=tuple((dict(page.chosen) | {name: x}).items())) for x in values}
        options = [text for name, values in product.options.items() for text in (name, *values)]
        facts = product.title, f"Price: {product.price_text}", "Rating: N.A."
        return [*texts, "< Prev", *options, *facts, *_TABS, "Buy Now"], links

    def _expert(self) -> str | None:
        """It knows the target: search for its title, choose it and its options, and buy."""
        page, target = self.page, self.catalog.products[self.goal.asin]
        if page.asin == target.asin and not page.tab:
            named = self.goal.options.values() if isinstance(self.goal.options, dict) else self.goal.options
            lacking = [x for x in named if x in self._links and x not in dict(page.chosen).values()]
            return f"click[{[*lacking, 'buy now'][0]}]"
        if page.results is None:
            return f"search[{target.title}]"
        if page.asin is not None or target.asin not in page.results[(page.number - 1) * _PER_PAGE :]:
            return "click[back to search]"
        return f"click[{target.asin.lower() if target.asin.lower() in self._links else 'next >'}]"
