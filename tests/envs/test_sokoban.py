import pytest
from agentrl_envs.sokoban import Room, Sokoban

from agentrl_jax import check_env
from tests.envs.playing import by_expert, started, total


@pytest.mark.parametrize(("size", "boxes", "count"), [(6, 1, 200), (7, 2, 5)])
def test_every_room_can_be_won_and_no_test_room_is_trained_on(size, boxes, count):
    with started("sokoban", size=size, boxes=boxes, expert=True) as environment:
        played = {split: [by_expert(environment, task, split) for task in range(count)] for split in ("train", "test")}
    for outcomes in played["train"] + played["test"]:
        assert outcomes[-1].success and total(outcomes) == pytest.approx(10 + boxes - 0.1 * (len(outcomes) - 1))
    assert {x[0].observation for x in played["train"]}.isdisjoint(x[0].observation for x in played["test"])


def test_pushes_walls_and_rewards():
    game, floor = Sokoban(), frozenset(complex(x, y) for x in range(1, 5) for y in (1, 2))
    text, _ = game.restore(Room(floor, frozenset([3 + 1j, 1 + 2j]), frozenset([2 + 1j, 2 + 2j]), 1 + 1j))
    assert text.splitlines()[1:3] == ["# P X O _ #", "# O X _ _ #"]
    steps = [game.step(action) for action in ("up", "Right.", "down", "right", "right", "jump")]
    assert [step[1] for step in steps] == pytest.approx([-0.1, 0.9, -0.1, -1.1, -0.1, -0.1])
    assert steps[-1][0].splitlines()[1] == "# _ _ S X #" and not steps[-1][4]["valid"]


def test_it_repeats_restores_and_trains(train):
    assert "snapshots restore their turns" in check_env("sokoban")
    run = train(
        "gigpo", "iterations=2 rollout.max_turns=3 rollout.max_context=512 algorithm.entropy=0.01", env="sokoban"
    )
    assert run.column("learner/updates") == [1, 1]
