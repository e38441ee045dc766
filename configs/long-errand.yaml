# A search of up to 20 turns, for comparing methods on a CPU. The prompt holds only the current turn, so that
# episodes share most of their tokens, and a good policy has to stay random.
iterations: 20
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: errand
  args: {level: 3}
prompt:
  context: window
  window: 0
rollout:
  tasks: 8
  group_size: 8
  reply: constrained
  max_context: 2048
algorithm:
  kl: 0
learner:
  minibatches: 2
  row_tokens: 1024
optimizer:
  learning_rate: 2.0e-5
  warmup_iterations: 4
sampler:
  cache_tokens: 4096
eval:
  every: 20
  episodes: 168
  temperature: 1
