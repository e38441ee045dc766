# What the GiGPO paper's runs share (arXiv 2505.10978). The benchmarks' presets extend it.
iterations: 150
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
prompt:
  context: window
  window: 2
rollout:
  tasks: 16
  group_size: 8
  max_new_tokens: 512
  max_context: 4608  # a prompt of 4096, and the reply
  temperature: 1.0
algorithm:
  name: gigpo
  kl: 0.01
  entropy: 0.001
learner:
  old_logp: recompute
  row_tokens: 6144
optimizer:
  learning_rate: 1.0e-6
  weight_decay: 0.01
  max_grad_norm: 1.0
sampler:
  cache_tokens: 262144
  batch_tokens: 4096
eval:
  every: 5
  episodes: 128
  temperature: 0.4
