"""Which of a host's chips go to the learner and which to the sampler. It is decided before JAX opens any."""

from typing import Literal, NamedTuple

from agentrl_jax.errors import RunError
from agentrl_jax.run.schema import Config
from agentrl_jax.runtime import USABLE, Machine

_TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}  # the parts of a host that can be opened on their own


class Part(NamedTuple):
    """What one process gets."""

    chips: tuple[str, ...]
    environment: dict[str, str] = {}  # noqa: RUF012
    share: float = 1.0  # of each chip's memory


class Layout(NamedTuple):
    placement: Literal["process", "inline", "ray"]
    learner: Part
    sampler: Part


def lay_out(config: Config, machine: Machine) -> Layout:
    settings, chips, everything = config.sampler, machine.chips, Part(machine.chips)
    obstacle = _obstacle(config, machine)
    placement = settings.placement if settings.placement != "auto" else "inline" if obstacle else "process"
    if placement == "process" and obstacle and machine.platform == "tpu":
        raise RunError(f"a sampler process cannot open a TPU here, because {obstacle}; set sampler.placement=inline")
    if placement == "inline" and config.rollout.staleness:
        raise RunError(
            "rollout.staleness needs a sampler that runs beside the learner, but an inline one takes turns with it"
            + f" ({obstacle})" * bool(obstacle)
            + "; set sampler.placement=ray, or rollout.staleness=0"
        )
    if placement != "process" or machine.platform == "cpu":
        return Layout(placement, everything, everything)
    if machine.platform == "gpu" and (len(chips) == 1 or machine.opened):
        shares = USABLE - settings.memory_share, settings.memory_share
        return Layout(placement, *(Part(chips, {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{x:.2f}"}, x) for x in shares))
    kept = len(chips) - (settings.devices or len(chips) // 2)
    if kept < 1:
        raise RunError(f"sampler.devices={settings.devices} leaves the learner none of the {len(chips)} chips")
    return Layout(placement, _own(machine, chips[:kept], 0), _own(machine, chips[kept:], 1))


def _obstacle(config: Config, machine: Machine) -> str:
    """Why a second process cannot have chips of its own."""
    if machine.platform != "cpu" and machine.opened:
        return "JAX has already opened the chips"
    if machine.platform == "tpu" and config.hosts.count > 1:
        return "a slice of several hosts cannot be shared"
    return "there is only one chip" * (machine.platform == "tpu" and len(machine.chips) == 1)


def _own(machine: Machine, chips: tuple[str, ...], index: int) -> Part:
    if machine.platform == "gpu":
        return Part(chips, {"CUDA_VISIBLE_DEVICES": ",".join(chips)})
    if len(chips) not in _TPU_BOUNDS:
        raise RunError(f"a process can open 1, 2 or 4 of a host's TPU chips, not {len(chips)}; change sampler.devices")
    port = 8476 + index
    environment = {"TPU_VISIBLE_CHIPS": ",".join(chips), "TPU_CHIPS_PER_PROCESS_BOUNDS": _TPU_BOUNDS[len(chips)]}
    environment |= {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_PORT": str(port)}
    return Part(chips, environment | {"TPU_PROCESS_ADDRESSES": f"localhost:{port}"})
