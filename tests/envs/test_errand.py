import random

import pytest
from agentrl_envs.errand import LEVELS, Errand


def play(env, choose, **options):
    text, info = env.reset(seed=0, options=options)
    transcript = [text]
    while True:
        text, reward, terminated, truncated, info = env.step(choose(info))
        transcript.append(text)
        if terminated or truncated:
            assert reward == info["success"] == terminated
            return transcript, reward
        assert reward == 0


@pytest.mark.parametrize("level", LEVELS)
def test_held_out_tasks_are_combinations_never_trained_on(level):
    env = Errand(level)
    train, test = ([env.task(split, i) for i in range(env.num_tasks(split))] for split in ("train", "test"))
    assert len({*train, *test}) == len(train) + len(test) == 4 * len(test)
    assert {(task.sources, task.target) for task in train} == {(task.sources, task.target) for task in test}


@pytest.mark.parametrize("level", LEVELS)
def test_the_expert_wins_every_task_with_admissible_actions(level):
    def expert(info):
        assert info["expert_action"] in info["actions"]
        return info["expert_action"]

    env = Errand(level)
    games = [play(env, expert, split="test", task=task) for task in range(env.num_tasks("test"))]
    assert all(reward == 1 for _, reward in games)
    assert max(len(transcript) - 1 for transcript, _ in games) == {1: 4, 2: 6, 3: 12, 4: 21}[level]


def test_random_play_rarely_wins():
    env, rng = Errand(), random.Random(0)
    wins = [play(env, lambda info: rng.choice(info["actions"]), task=i % 72)[1] for i in range(1000)]
    assert 0.02 < sum(wins) / len(wins) < 0.2


def test_a_closed_container_hides_its_object():
    env = Errand(3)
    task = next(i for i in range(env.num_tasks("train")) if env.task("train", i).sources == ("box",))
    _, info = env.reset(seed=0, options={"task": task})
    assert "box" not in info["goal"]
    assert env.step("go to box")[0] == "You are at the box. It is closed."
    assert env.step(f"take {env.lying['box']}")[4]["valid"] is False
    assert env.step(" Open box.")[0].startswith("You open the box. You see the")


def test_the_seed_picks_the_task_if_none_is_given():
    goals = [Errand().reset(seed=seed, options={})[1]["goal"] for seed in (1, 1, 2)]
    assert goals[0] == goals[1] != goals[2]
