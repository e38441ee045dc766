"""Environments that fail, in the sampler's process and in workers."""

import psutil
import pytest

from agentrl_jax.episodes import read_episodes
from agentrl_jax.errors import RunError
from agentrl_jax.sampler.environment import CheckedEnvironment
from agentrl_jax.sampler.hosting import pool_size
from agentrl_jax.sampler.settings import EnvSettings
from tests import environments

ALL_FIVE = "iterations=1 rollout.tasks=5 rollout.group_size=2 env.args.menu=true"


def workers():
    return [p for p in psutil.Process().children() if p.status() != "zombie" and "agentrl_envs.workers" in p.cmdline()]


@pytest.mark.parametrize(
    ("env", "fault", "count"),
    [
        ("Flaky", "raise", 0),
        ("Flaky", "hang", 0),
        ("AsyncFlaky", "raise", 0),
        ("AsyncFlaky", "hang", 0),
        ("Flaky", "hang", 2),
        ("Flaky", "crash", 2),
    ],
)
def test_a_failing_step_costs_its_episode_which_is_counted_and_not_scored(train, env, fault, count):
    before = workers()
    run = train(
        "grpo", f"{ALL_FIVE} env.args.fault={fault} env.args.bad=[3] env.workers={count} env.timeout=1.5", env=env
    )
    episodes = read_episodes(run.folder.episodes_file(1))
    assert sorted(episode.job.task for episode in episodes) == [0, 0, 1, 1, 2, 2, 4, 4]
    assert (run.metrics[0]["train/lost"], len(run.terms[0])) == (2, 16)
    assert run.metrics[0]["train/success"] == sum(episode.success for episode in episodes) / 8
    assert workers() == before


def test_losses_that_keep_happening_stop_the_run_with_their_cause(train):
    flaky = f"{ALL_FIVE} iterations=9 env.args.fault=raise"
    with pytest.raises(RunError, match=r"6 of 10 episodes were lost.*ZeroDivisionError"):
        train("grpo", f"{flaky} env.args.bad=[0,1,2]", env="Flaky")
    with pytest.raises(RunError, match=r"3 iterations in a row lost over 20%.*ZeroDivisionError"):
        train("grpo", f"{flaky} env.args.bad=[0,1]", env="Flaky")
    with pytest.raises(RunError, match=r"did not finish step in 0.2 s.*set env.workers"):
        train("grpo", f"{flaky} env.args.fault=hang env.args.bad=[0] env.timeout=0.2 sampler.timeout=0.3", env="Flaky")


def test_evaluation_shows_its_lost_episodes(train):
    line = train(
        "grpo", f"{ALL_FIVE} env.args.fault=raise env.args.bad=[1] eval.every=1 eval.episodes=4", env="Flaky"
    ).metrics[0]
    assert (line["eval/lost"], line["eval_before/lost"]) == (2, 2)


def test_a_bounded_pool_overlaps_slow_steps_with_generation(train, tmp_path):
    words = (
        f"env.name={environments.__file__}:Waiting",
        f"env.args.folder={tmp_path}",
        "env.workers=3",
        "env.timeout=60",
    )
    run = train("grpo", "iterations=1 rollout.tasks=5 rollout.group_size=2", *words, env="sokoban")
    assert (run.metrics[0]["train/lost"], run.metrics[0]["train/steps"]) == (0, 30)
    assert len(list(tmp_path.glob("process-*"))) == 3


def test_workers_play_the_episodes_and_branches_of_the_sampler_s_own_process(train):
    own, pooled = (train("factor", f"iterations=1 env.workers={count}", env="SavingMailer") for count in (0, 2))
    for (_, a), (_, b) in zip(own.played, pooled.played, strict=True):
        assert [turn.text for turn in a.turns] == [turn.text for turn in b.turns]


def test_the_default_pool_fits_the_memory_that_it_is_given():
    model = CheckedEnvironment(EnvSettings())
    assert pool_size(EnvSettings(), model) == 0
    model.worker_mb = 1100
    assert [pool_size(EnvSettings(**x), model) for x in ({}, {"memory_gb": 0.5}, {"workers": 0})] == [10, 1, 0]
