extends: webshop
model:
  name: Qwen/Qwen2.5-7B-Instruct
  remat: true
