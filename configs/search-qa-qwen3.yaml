# The protocol was published for Qwen2.5. With thinking on, Qwen3 writes the think tags itself.
extends: search-qa
model:
  name: Qwen/Qwen3-1.7B
prompt:
  thinking: true
