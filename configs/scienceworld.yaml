# Our own settings, after the ALFWorld protocol; no paper's. Needs the scienceworld extra, and Java.
extends: gigpo-protocol
env:
  name: scienceworld
  reward_scale: 10
rollout:
  max_turns: 50
learner:
  minibatch_turns: 256
eval:
  split: dev
