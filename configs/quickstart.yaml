# A small real model learns a multi-turn errand on a CPU.
iterations: 15
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32  # most CPUs have no bfloat16 products
env:
  name: errand
  args: {level: 1}
rollout:
  tasks: 8
  group_size: 8
  reply: constrained
  max_new_tokens: 64  # for environments that list no actions
  max_context: 2048
algorithm:
  name: gigpo
  loss: dgpo
learner:
  minibatches: 2  # DGPO's decay acts from the second update of a batch
  row_tokens: 512
optimizer:
  learning_rate: 2.0e-5
  warmup_iterations: 4
sampler:
  cache_tokens: 4096
eval:
  every: 5
  episodes: 96
