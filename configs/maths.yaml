# Our own settings for single-turn maths with DGPO's loss; no paper's. Needs the questions extra, and env.args.file.
iterations: 200
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
env:
  name: questions
rollout:
  tasks: 128
  group_size: 8
  max_new_tokens: 2048
  max_context: 3072
algorithm:
  name: grpo
  loss: dgpo
learner:
  minibatches: 8
  row_tokens: 6144
sampler:
  cache_tokens: 262144
  batch_tokens: 4096
eval:
  every: 10
  episodes: 256
