# A few expert episodes teach the quickstart's model to write the errand's actions itself. See `free-text`.
iterations: 6
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: errand
  args: {level: 1}
rollout:
  tasks: 8
  max_new_tokens: 6
  max_context: 2048
algorithm:
  name: sft
learner:
  minibatches: 2
  row_tokens: 1024
optimizer:
  learning_rate: 3.0e-5
sampler:
  cache_tokens: 4096
eval:
  every: 100
  episodes: 96
