"""Whether a config's method can run with its environment, found out before any model is loaded."""

from contextlib import closing

from agentrl_jax.algorithms.objective import Method, build_method
from agentrl_jax.algorithms.signals import Facts
from agentrl_jax.errors import RunError
from agentrl_jax.run.schema import Config
from agentrl_jax.run.tasks import held_out_jobs, training_jobs
from agentrl_jax.sampler.environment import CheckedEnvironment
from agentrl_jax.sampler.rewards import load_functions


def checked_method(config: Config) -> tuple[Method, Facts]:
    method = build_method(config.algorithm, max_length=config.rollout.max_new_tokens)
    load_functions(config.rewards)
    if config.eval.every:
        held_out_jobs(config)

    def has_expert() -> bool:
        with closing(CheckedEnvironment(config.env)) as environment:
            (job,) = training_jobs(config.seed, 1, [0 if facts.available else None], [1])
            environment.start()
            return environment.reset(job).expert_action is not None

    with closing(CheckedEnvironment(config.env)) as environment:
        facts = Facts(
            model=config.model.name,
            tasks=config.rollout.tasks,
            group_size=config.rollout.group_size,
            max_new_tokens=config.rollout.max_new_tokens,
            constrained=config.rollout.reply == "constrained",
            window=config.prompt.window,
            parser=config.prompt.parser,
            available=environment.num_tasks("train"),
            can_restore=environment.has_snapshots or not environment.side_effects,
            has_expert=has_expert,
        )
    if unmet := [need.text for need in method.recipe.needs if not need.met(facts)]:
        raise RunError("\n".join(f"{config.algorithm.name} needs {text}" for text in unmet))
    return method, facts
