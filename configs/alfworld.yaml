# GiGPO's protocol on ALFWorld. Needs the alfworld extra, and alfworld-download.
extends: gigpo-protocol
env:
  name: alfworld
  reward_scale: 10
rollout:
  max_turns: 50
  max_context: 2560  # a prompt of 2048, and the reply
learner:
  minibatch_turns: 256
eval:
  split: valid_seen
