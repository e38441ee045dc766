# The quickstart's errand with free replies. Give it the export of a `warm-start` run as model.name.
iterations: 15
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: errand
  args: {level: 1}
rollout:
  tasks: 8
  group_size: 8
  max_new_tokens: 6
  max_context: 2048
algorithm:
  name: gigpo
  # Divided by a failing group's std, the penalty outweighs the rare success, and the policy learns only to walk.
  args: {invalid_penalty: 0}
learner:
  minibatches: 2
  row_tokens: 1024
optimizer:
  learning_rate: 1.0e-5
  warmup_iterations: 4
sampler:
  cache_tokens: 4096
eval:
  every: 5
  episodes: 96
