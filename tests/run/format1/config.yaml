format: 1
run_dir: format1
seed: 0
iterations: 2
model:
  name: tiny
  dtype: float32
  remat: false
env:
  name: errand
  args:
    level: 1
prompt:
  system: Do the task, one action at a time.
  turn: '{% if first %}{{ goal }}

    {% endif %}{{ observation }}'
  context: window
  window: 0
  thinking: false
  stop: []
  parser: null
rollout:
  tasks: 2
  group_size: 4
  max_turns: 3
  max_new_tokens: 64
  max_context: 2048
  overflow: drop
  reply: constrained
  temperature: 1.0
  ignore_eos: false
algorithm:
  name: dynamo
  args: {}
  loss: null
  loss_args: {}
  reduction: null
  kl: 0.0
  kl_estimator: k3
  entropy: 0.1
learner:
  minibatches: 2
  epochs: 1
  row_tokens: 256
  old_logp: auto
optimizer:
  learning_rate: 0.001
  schedule: constant
  warmup_iterations: 4
  decay_iterations: null
  weight_decay: 0.01
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  max_grad_norm: 1.0
sampler:
  placement: inline
  cache_tokens: 4096
  batch_tokens: 32
  max_episodes: 256
  timeout: 600
eval:
  every: 0
  episodes: 96
  temperature: 0.4
  split: test
checkpoint:
  every: 10
  keep: 2
