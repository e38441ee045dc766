import gzip
import os
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agentrl_models.sharding import make_mesh, sharding, weight_shardings

from agentrl_jax.episodes import read_episodes, write_episodes
from agentrl_jax.errors import RunError
from agentrl_jax.learner.optimizer import initial_state
from agentrl_jax.run import checkpoints
from agentrl_jax.run.folder import RunFolder
from agentrl_jax.run.tasks import evaluation_jobs, training_jobs, training_tasks
from tests import tiny


def test_episodes_read_back_whole(tmp_path):
    turns = [
        tiny.turn([1, 2], [3], text="é\u2028\udcff", logp=np.float32([-0.1]), allowed=((3, 4),), reward=0.1),
        tiny.turn([1, 2, 3, 5], [6, 7], action_span=(1, 2)),
        tiny.turn([1, 9], [2]),
    ]
    episodes = [tiny.episode(turns), tiny.episode([], group=1)]
    write_episodes(tmp_path / "e.jsonl.gz", episodes)

    def plain(episodes):
        return [vars(episode) | {"turns": list(map(vars, episode.turns))} for episode in episodes]

    np.testing.assert_equal(plain(read_episodes(tmp_path / "e.jsonl.gz")), plain(episodes))


def test_episodes_of_a_later_format_are_refused(tmp_path):
    (tmp_path / "e.jsonl.gz").write_bytes(gzip.compress(b'{"format": 2}\n'))
    with pytest.raises(RunError, match="format 2"):
        read_episodes(tmp_path / "e.jsonl.gz")


def state_on(mesh):
    return initial_state(jax.device_put(tiny.weights(), weight_shardings(tiny.ARCHITECTURE, mesh)))


def test_a_checkpoint_from_four_devices_loads_on_two_with_the_recipe_s_state(tmp_path):
    four, two = make_mesh(jax.devices()[:4], fsdp=4), make_mesh(jax.devices()[:2], tensor=2)
    initial = {"count": 0, "buffer": np.zeros(0), "empty": np.zeros((0, 3), bool), "head": (jnp.zeros(2),)}
    grown = initial | {"count": 2**40, "buffer": np.array([0.1, 0.2]), "head": (jnp.ones(2),)}
    checkpoints.save(RunFolder(tmp_path), 3, state_on(four), grown, keep=1)
    state = checkpoints.load_state(RunFolder(tmp_path), 3, tiny.ARCHITECTURE, two)
    recipe_state = checkpoints.load_recipe_state(RunFolder(tmp_path), 3, initial)
    np.testing.assert_equal(jax.device_get(state), jax.device_get(state_on(four)))
    assert jax.tree.map(lambda x: x.sharding, state) == jax.tree.map(lambda x: x.sharding, state_on(two))
    np.testing.assert_equal(jax.device_get(recipe_state), jax.device_get(grown))
    assert jax.tree.map(type, recipe_state) == jax.tree.map(type, grown)


def test_a_failed_save_is_reported_and_the_checkpoint_before_still_loads(tmp_path, monkeypatch):
    folder, mesh = RunFolder(tmp_path), make_mesh(jax.devices()[:1])
    for iteration in (1, 2, 3):
        checkpoints.save(folder, iteration, state_on(mesh), (), keep=2)

    def full(*args):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"could not save.*No space left"):
        patch.setattr(os, "rename", full)
        checkpoints.save(folder, 4, state_on(mesh), (), keep=2)
    assert folder.checkpoints() == [2, 3]
    np.testing.assert_equal(
        jax.device_get(checkpoints.load_weights(folder, 3, tiny.ARCHITECTURE, mesh)), tiny.weights()
    )
    checkpoints.save(folder, 4, state_on(mesh), (), keep=2)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["000003", "000004"]


def test_a_damaged_checkpoint_is_named(tmp_path):
    folder, mesh = RunFolder(tmp_path), make_mesh(jax.devices()[:1])
    checkpoints.save(folder, 1, state_on(mesh), (), keep=1)
    for path in filter(Path.is_file, Path(folder.checkpoint(1) / "weights").rglob("d/*")):
        os.truncate(path, 10)
    with pytest.raises(RunError, match=r"cannot load the checkpoint .*000001"):
        checkpoints.load_weights(folder, 1, tiny.ARCHITECTURE, mesh)


@pytest.mark.parametrize("dtype", ["float64", "int8", "bfloat16", "float32"])
def test_a_changed_bit_in_the_recipe_s_state_is_noticed(tmp_path, dtype):
    folder, mesh = RunFolder(tmp_path), make_mesh(jax.devices()[:1])
    values = np.random.default_rng(0).uniform(0, 100, 5000).astype(jnp.dtype(dtype))
    kept = {"values": jax.device_put(values, sharding(mesh)) if dtype == "bfloat16" else values, "seen": True}
    checkpoints.save(folder, 1, state_on(mesh), kept, keep=1)
    np.testing.assert_array_equal(checkpoints.load_recipe_state(folder, 1, kept)["values"], values)
    for path in filter(Path.is_file, Path(folder.checkpoint(1) / "recipe").rglob("d/*")):
        path.write_bytes(path.read_bytes().replace(raw := values.tobytes(), bytes([raw[0] ^ 1]) + raw[1:]))
    with pytest.raises(checkpoints.Unreadable, match="its item 'recipe' is not as it was saved"):
        checkpoints.load_recipe_state(folder, 1, kept)


def test_every_task_is_played_once_in_each_shuffled_pass():
    order = [task for iteration in range(1, 8) for task in training_tasks(0, iteration, 3, 7)]
    passes = [order[start : start + 7] for start in (0, 7, 14)]
    assert all(sorted(one) == list(range(7)) for one in passes)
    assert passes[0] != passes[1]


def test_a_group_shares_its_task_and_seed_and_evaluation_shares_neither():
    jobs = training_jobs(0, 1, [4, 4], [2, 3])
    assert (len({(job.task, job.seed) for job in jobs}), len({job.key for job in jobs})) == (2, 5)
    held_out = evaluation_jobs(0, "test", 4, 100)
    assert [(job.task, job.seed) for job in held_out] == [
        (job.task, job.seed) for job in evaluation_jobs(1, "test", 4, 100)
    ]
    assert [job.task for job in held_out] == [0, 25, 50, 75]
    assert min(job.seed for job in held_out) > max(job.seed for job in jobs)


def test_stored_episodes_keep_odd_text_and_every_bit_of_their_numbers(tmp_path):
    logp = np.float32([-1e-30, -0.1, -16.777217, 0])
    turn = tiny.turn([1], range(4), logp=logp, entropy=logp[::-1], text="\ud800 \u2028 \x00", reward=0.1)
    write_episodes(tmp_path / "e", [replace(tiny.episode([turn]), details={"limit": float("inf"), "id": 2**70})])
    (episode,) = read_episodes(tmp_path / "e")
    np.testing.assert_equal(vars(episode.turns[0]), vars(turn))
    assert episode.details == {"limit": float("inf"), "id": 2**70}
