# SmolLM2 learns where household objects belong, in TextWorldExpress. Needs the textworld-express extra, and Java.
iterations: 40
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: textworld-express
  args:
    game: twc
    params: {numLocations: 1, numItemsToPutAway: 1, includeDoors: 0, limitInventorySize: 0}
  workers: 16
prompt:
  system: Put the object where it belongs.
  turn: "{{ observation }}"
rollout:
  tasks: 8
  group_size: 8
  max_turns: 4
  reply: constrained
  max_context: 2048
algorithm:
  name: gigpo
  entropy: 0.15  # with less, it stops trying to open things first
learner:
  minibatches: 2
  row_tokens: 1024
optimizer:
  learning_rate: 3.0e-5
  warmup_iterations: 4
sampler:
  cache_tokens: 8192
eval:
  every: 10
  episodes: 128
