# GiGPO's protocol on Search-QA. Needs the search extra, env.args.file, and a corpus or retriever; the paper's is dense.
extends: gigpo-protocol
iterations: 200
env:
  name: search-qa
prompt:
  window: 4
rollout:
  tasks: 256
  group_size: 5
  max_turns: 4
algorithm:
  args: {invalid_penalty: 0.01, similarity: 0.9}
  kl: 0.001
  entropy: 0
learner:
  minibatch_turns: 512
