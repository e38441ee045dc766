"""`plan`'s estimates beside XLA's, for programs compiled for H100s: `python -m benchmarks.gpu_memory`.

It needs `jax[cuda13]`, but no GPU.
"""

from typing import Any

import jax
from agentrl_models.sharding import make_mesh
from jax.experimental.topologies import get_topology_desc

from agentrl_jax import runtime
from agentrl_jax.run.config import read_config
from benchmarks.measuring import row
from tests import programs

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 30 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
LAYOUTS = [
    ("learner", 1, "alfworld"),
    ("learner", 1, "alfworld model.dtype=float32"),
    ("learner", 1, "alfworld learner.row_tokens=16384"),
    ("learner", 4, "alfworld"),
    ("learner", 4, "alfworld mesh.fsdp=2"),
    ("learner", 4, "alfworld mesh.fsdp=4 learner.row_tokens=16384"),
    ("learner", 8, "alfworld-7b mesh.fsdp=4 mesh.tensor=2 learner.row_tokens=16384"),
    ("learner", 1, "alfworld-7b lora.rank=32 learner.row_tokens=16384"),
    ("sampler", 1, "alfworld"),
    ("sampler", 1, "alfworld-qwen3"),
    ("sampler", 2, "alfworld-7b mesh.tensor=2"),
]

if __name__ == "__main__":
    runtime.tune("gpu")
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # loads the plugin
    row("Part", "Chips", "Config", "Estimate", "XLA", "Ratio")
    for part, count, words in LAYOUTS:
        config = read_config(words.split()[0], words.split()[1:])
        chips: Any = get_topology_desc("h100", "cuda", target_config=H100, topology=f"1x1x{count}").devices
        estimate, found = programs.estimated_and_compiled(part, config, make_mesh(chips, **config.mesh.model_dump()))
        row(part, count, words, f"{estimate:.1f} GiB", f"{found:.1f} GiB", f"{estimate / found:.2f}")
