"""Our estimators against the exact policy gradient: `python benchmarks/yardstick.py`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from agentrl_jax import Steps, advantages, testing
from agentrl_jax.testing.exact import Interval

# FACTOR and StepPO get the exact values, and ProxMO and BiPACE features that are one-hot in the observation.
ESTIMATORS: dict[str, Callable[[Steps], Any]] = {
    "RLOO": partial(advantages.per_step, estimator=advantages.rloo),
    "Dr.GRPO": partial(advantages.per_step, estimator=advantages.dr_grpo),
    "GRPO": partial(advantages.per_step, estimator=advantages.grpo),
    "GiGPO": advantages.gigpo,
    "GiGPO, `mean_norm`": partial(advantages.gigpo, mode="mean_norm"),
    "GiGPO, `trajectories`": partial(advantages.gigpo, episode_stats="trajectories"),
    "HGPO": advantages.hgpo,
    "ProxMO": lambda steps: advantages.proxmo(steps, steps.columns["features"]),
    "BiPACE": lambda steps: advantages.bipace(steps, steps.columns["features"]),
    "StepPO, exact values": lambda steps: advantages.steppo(steps, steps.columns["value"]).advantage,
    "FACTOR, exact values": lambda steps: advantages.factor(steps, steps.columns["value"]),
}


def shown(interval: Interval, digits: int) -> str:
    margin = max(interval.value - interval.low, interval.high - interval.value)
    return f"{interval.value:.{digits}f} ± {margin:.{digits}f}"


def main() -> None:
    for problem in testing.mdps.ALL:
        results = {name: testing.yardstick(estimator, problems=[problem]) for name, estimator in ESTIMATORS.items()}
        heads = [f"{row.horizon} turns, groups of {row.group_size}" for row in results["RLOO"]]
        print(
            f"\n### `{problem.__name__}`\n\n| Cosine / variance | {' | '.join(heads)} |\n{'|---' * (len(heads) + 1)}|"
        )
        for name, rows in results.items():
            print(f"| {name} | {' | '.join(f'{shown(row.cosine, 3)} / {shown(row.variance, 2)}' for row in rows)} |")


if __name__ == "__main__":
    main()
