"""Layouts, memory estimates and lowering, all for hardware that is not here."""

import jax
import pytest
from agentrl_models.sharding import abstract_mesh, make_mesh

from agentrl_jax.errors import RunError
from agentrl_jax.run import loop, sizing
from agentrl_jax.run.config import PRESETS, read_config, resolve
from agentrl_jax.run.layout import lay_out
from agentrl_jax.runtime import Machine
from tests import programs
from tests.commands import invoke
from tests.runs import run_here


def layout(platform, chips, words="", opened=False):
    return lay_out(read_config("quickstart", words.split()), Machine(platform, tuple(chips), opened))


def test_two_processes_get_disjoint_chips():
    placement, learner, sampler = layout("tpu", "01234567")
    assert placement == "process"
    assert [part.environment["TPU_VISIBLE_CHIPS"] for part in (learner, sampler)] == ["0,1,2,3", "4,5,6,7"]
    assert {part.environment["TPU_CHIPS_PER_PROCESS_BOUNDS"] for part in (learner, sampler)} == {"2,2,1"}
    assert learner.environment["TPU_PROCESS_PORT"] != sampler.environment["TPU_PROCESS_PORT"]
    parts = layout("gpu", "2567", "sampler.devices=1")[1:]
    assert [part.environment for part in parts] == [{"CUDA_VISIBLE_DEVICES": x} for x in ("2,5,6", "7")]


def test_a_lone_gpu_s_memory_is_shared():
    assert [part.environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] for part in layout("gpu", "0")[1:]] == ["0.65", "0.25"]


def test_chips_that_no_second_process_can_open_select_inline():
    cases = layout("tpu", "0"), layout("tpu", "0123", "hosts.count=4"), layout("gpu", "01", opened=True)
    assert {case.placement for case in cases} == {"inline"}
    for words, cause in {"sampler.placement=process": "only one chip", "rollout.staleness=1": "takes turns"}.items():
        with pytest.raises(RunError, match=cause):
            layout("tpu", "0", words)


def test_new_keys_leave_the_default_folder_s_name_as_released():
    assert resolve(read_config()).run_dir == "runs/errand-gigpo-c13db691"


@pytest.mark.parametrize("preset", sorted(x.stem for x in PRESETS.glob("*.yaml") if read_config(x.stem).hosts.chip))
def test_each_hardware_preset_fits_its_chips(preset):
    assert invoke("plan", preset).stdout.endswith("It fits.\n")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("alfworld-7b --chip h100", "does not fit"),
        ("v5e-16 mesh.fsdp=4 mesh.tensor=4", "tensor=4 does not divide the model's key/value heads"),
        ("v5e-8 mesh.fsdp=8", "does not divide the 4 devices"),
        ("alfworld --chip v5", "did you mean 'v5"),
    ],
)
def test_what_cannot_work_is_refused(words, cause):
    result = invoke("plan", *words.split())
    assert (result.exit_code, cause in result.stderr) == (1, True), result.stderr


OPEN = "learner.row_tokens=null sampler.batch_tokens=null sampler.cache_tokens=null "


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        ("", (2048, 512, 32768)),
        ("--chip h200", (16384, 4096, 327680)),
        ("--chip h100", (8192, 4096, 262144)),
        ("--chip h100 learner.row_tokens=512 sampler.cache_tokens=8192", (512, 4096, 8192)),
        ("--chip h100 algorithm.name=scope algorithm.args.teacher=Qwen/Qwen2.5-7B", (2048, 4096, 262144)),
        ("--chip h100 sampler.placement=ray", (8192, 512, 32768)),
        ("--chip a100-40 sampler.placement=inline", (2048, 512, 32768)),
    ],
)
def test_sizes_that_are_left_open_grow_into_a_chip_s_free_memory(words, sizes):
    result = invoke("plan", "alfworld", *(OPEN + words).split())
    assert "Tokens: {} in a row, {} in a pass, {} in".format(*sizes) in result.stdout
    assert result.exit_code == 0


def test_a_run_fits_its_sizes_to_the_device_and_stores_them_open(monkeypatch, tiny_model, tmp_path, one_device):
    seen, start = [], loop.Playing
    monkeypatch.setattr(sizing, "_usable_bytes", lambda: 2**33)
    monkeypatch.setattr(
        loop, "Playing", lambda config, *args, **more: seen.append(config) or start(config, *args, **more)
    )
    words = f"{OPEN} model.name={tiny_model} run_dir={tmp_path} iterations=1 eval.every=0 sampler.placement=inline"
    result = run_here("quickstart", [*words.split(), "rollout.tasks=1", "rollout.max_turns=1", "model.dtype=float32"])
    assert (seen[0].learner.row_tokens, seen[0].sampler.batch_tokens) == (16384, 4096)
    assert result.metrics[0]["sampler/logp_gap"] < 1e-4
    assert read_config(str(result.folder.config_file)).learner.row_tokens is None


def test_adapters_make_a_larger_model_fit():
    assert invoke("plan", "alfworld-7b", "--chip=h100", "lora.rank=32", "sampler.memory_share=0.45").exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(
    ("preset", "devices", "tensor"),
    [("alfworld", 16, 2), ("alfworld", 64, 1), ("alfworld-7b", 16, 1), ("alfworld-7b", 64, 4)],
)
def test_the_update_and_the_decode_step_lower(platform, preset, devices, tensor):
    kind = "TPU v5e" if platform == "tpu" else "GPU h100"
    config, mesh = read_config(preset), abstract_mesh(devices, fsdp=16 // tensor, tensor=tensor, kind=kind)
    steps = programs.learner(config, mesh) + programs.sampler(config, mesh)
    exported = [jax.export.export(program, platforms=[platform])(*arguments) for program, arguments in steps]
    assert {x.nr_devices for x in exported} == {devices}
    assert ("splash" in exported[0].mlir_module()) == (platform == "tpu")


def assert_near(part, config, mesh):
    estimate, found = programs.estimated_and_compiled(part, config, mesh)
    print(f"estimated {estimate:.2f} GiB; XLA {found:.2f}")
    assert estimate == pytest.approx(found, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "devices"),
    [
        ("alfworld", 1),
        ("alfworld mesh.fsdp=8", 8),
        ("alfworld-7b mesh.fsdp=4 mesh.tensor=2", 8),
        ("alfworld-7b lora.rank=32 model.remat=false mesh.fsdp=2", 4),
        ("alfworld model.dtype=float32 mesh.tensor=2", 2),
    ],
)
def test_the_learner_s_estimate_is_near_xla_s(words, devices):
    config = read_config(words.split()[0], words.split()[1:])
    mesh = make_mesh(jax.devices()[:devices], **config.mesh.model_dump())
    assert_near("learner", config, mesh)


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "tensor"), [("alfworld", 1), ("alfworld-7b", 4)])
def test_the_sampler_s_estimate_is_near_xla_s(preset, tensor):
    config, mesh = read_config(preset, ["model.dtype=float32"]), make_mesh(jax.devices()[:tensor], tensor=tensor)
    assert_near("sampler", config, mesh)
