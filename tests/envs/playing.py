from contextlib import closing, contextmanager

from agentrl_jax.episodes import Job
from agentrl_jax.sampler.environment import CheckedEnvironment
from agentrl_jax.sampler.settings import EnvSettings


@contextmanager
def started(name, **args):
    with closing(CheckedEnvironment(EnvSettings(name=name, args=args))) as environment:
        environment.start()
        yield environment


def job(task, split="train"):
    return Job(split=split, task=task, seed=0, group=0, key=())


def by_expert(environment, task, split="train", most=200):
    """The outcomes of following the expert, whose actions must be admissible wherever some are listed."""
    outcomes = [now := environment.reset(job(task, split))]
    while not now.terminated and len(outcomes) <= most:
        assert now.expert_action in now.actions or not now.actions or environment.name == "scienceworld"
        outcomes.append(now := environment.step(now.expert_action))
    return outcomes


def total(outcomes):
    return sum(outcome.reward for outcome in outcomes)
