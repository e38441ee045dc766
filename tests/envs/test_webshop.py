"""Against pages, rewards and rankings that were recorded from the original."""

import json

import pytest
from agentrl_envs.webshop import reward
from agentrl_envs.webshop.catalog import Goal
from agentrl_envs.webshop.shop import Page, WebShop

from tests.envs.playing import by_expert, started

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recorded(data):
    pytest.importorskip("rapidfuzz")
    return lambda name: json.loads((data / f"webshop/{name}.json").read_bytes())


@pytest.fixture(scope="module")
def shop(data, recorded):
    return WebShop(str(data / "webshop"))


@pytest.fixture(scope="module")
def nouns(shop, recorded):
    return {shop.catalog.products[asin].title: words for asin, words in recorded("title_nouns").items()}.__getitem__


def goal_of(x):
    return Goal(x["asin"], x["instruction_text"], x["attributes"], x["goal_options"], x["price_upper"])


def test_every_recorded_reward(shop, recorded, nouns):
    products, purchases = shop.catalog.products, recorded("reference_rewards")
    scores = [
        reward.score(
            goal_of(x["goal"]),
            products[x["goal"]["asin"]],
            products[x["asin"]]._replace(price=x["price"]),
            x["options"],
            nouns,
        )
        for x in purchases
    ]
    assert len(scores) == 133 and scores == pytest.approx([x["reward"] for x in purchases])


def test_every_option_s_colour(shop, recorded):
    values = {x for product in shop.catalog.products.values() for listed in product.options.values() for x in listed}
    assert {x: reward.colour(x) for x in values} == {
        x: recorded_colours.get(x, x) for recorded_colours in [recorded("option_colors")] for x in values
    }


def test_every_recorded_page_given_the_recorded_rankings(data, recorded, nouns):
    for episode in recorded("reference_episodes"):
        steps, rankings = episode["steps"], {}
        for step in steps[1:]:  # what the result pages after each search showed
            if step["action"].startswith("search["):
                found = rankings[step["action"][7:-1].lower()] = []
                count = int(step["observation"].partition("Total results: ")[2].partition(")")[0])
            if "Total results" in step["observation"]:
                found += [
                    x.upper() for x in step["clickables"] if x[0] == "b" and len(x) == 10 and x.upper() not in found
                ]
                rankings[id(found)] = count
        shop = WebShop(
            str(data / "webshop"), nouns=nouns, ranker=lambda q, _, r=rankings: (r[q] + r[q][:1] * 50)[: r[id(r[q])]]
        )
        assert shop.restore((goal_of(episode["goal"]), Page()))[0] == steps[0]["observation"]
        for step in steps[1:]:
            text, score, done, _, info = shop.step(step["action"])
            assert (text, score, done) == (step["observation"], pytest.approx(step["reward"]), step["done"])
            assert info.get("actions", []) == [f"click[{x}]" for x in step["clickables"] if x != "search"]


def test_the_ranking_is_close_to_lucene_s(shop, recorded):
    pairs = [(shop.catalog.search(x["query"], 10), x["asins"]) for x in recorded("reference_search")]
    assert sum(len(set(ours) & set(theirs)) for ours, theirs in pairs) / sum(len(x) for _, x in pairs) > 0.97
    assert sum(ours[:1] == theirs[:1] for ours, theirs in pairs) >= 43


def test_the_goals_are_the_original_s_and_splitting_by_product_does_not_leak(data, shop, recorded):
    def plain(text):
        return text.partition(", and price lower")[0]

    assert len(shop.catalog.goals) == 6910
    assert len({goal.asin for goal in shop.catalog.goals[:500]}) == 146
    human = WebShop(str(data / "webshop"), goals="human").catalog.goals
    ours = {plain(goal.instruction) for goal in shop.catalog.goals + human}
    assert {plain(x["goal"]["instruction_text"]) for x in recorded("reference_rewards")} <= ours
    products = [{goal.asin for goal in shop._goals[split]} for split in ("train", "test")]
    assert products[1] and products[0].isdisjoint(products[1])


def test_the_expert_wins_nearly_always(data, recorded):
    with started("webshop", data=str(data / "webshop")) as environment:
        assert sum(by_expert(environment, task)[-1].success for task in range(60)) >= 55
