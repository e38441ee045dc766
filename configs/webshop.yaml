# GiGPO's protocol on the WebShop-compatible shop. Needs the webshop extra, spaCy's en_core_web_sm, and env.args.data.
extends: gigpo-protocol
env:
  name: webshop
  args:
    split_by: index
    dev_goals: 0
    partial_credit: false
    nouns: agentrl_envs.webshop.reward:spacy_nouns
  reward_scale: 10
rollout:
  max_turns: 15
algorithm:
  args: {mode: mean_norm}
learner:
  minibatch_turns: 64
