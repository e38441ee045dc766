"""A tiny random Qwen3 with a real tokenizer, and hand-made episodes."""

import json

import numpy as np
from agentrl_models import Architecture
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from agentrl_jax.episodes import Episode, Job, Turn

END_OF_TEXT, START, END = range(3)
VOCABULARY = 384
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "eos_token_id": END,
}
ARCHITECTURE = Architecture.from_huggingface(CONFIG)
# Like Qwen3's, it removes reasoning from earlier replies, and closes an empty thought when thinking is off.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if not enable_thinking %}<think></think>{% endif %}"
)
WORDS = (
    "system user assistant You are at the door desk shelf bed chair go to take put apple Bring from see with left right"
)


def weights(seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: rng.normal("norm" in name, 0.15, ARCHITECTURE.shape(tensor)).astype(np.float32)
        for name, tensor in ARCHITECTURE.tensors().items()
    }


def write_model(folder, layers=2):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([WORDS, *WORDS.split()[:3]], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"eos_token": special[2], "pad_token": special[0], "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | {"chat_template": TEMPLATE}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, END_OF_TEXT]}))
    tensors = {}
    for value, tensor in zip(weights().values(), ARCHITECTURE.tensors().values(), strict=True):
        for layer, part in enumerate([x.T for x in value[:layers]] if tensor.stacked else [value]):
            tensors[tensor.source.format(layer)] = np.ascontiguousarray(part)
    save_file(tensors, folder / "model.safetensors")
    return folder


def turn(prompt, reply, **fields):
    defaults = {
        "observation": "",
        "state": "",
        "logp": np.full(len(reply), -5, np.float32),
        "entropy": np.ones(len(reply), np.float32),
        "allowed": None,
        "finish": "stop",
        "version": 0,
        "text": "",
        "action": "",
        "action_span": (0, len(reply)),
        "valid": True,
        "reward": 0.0,
        "dropped": 0,
    }
    return Turn(prompt=np.array(prompt, np.int32), reply=np.array(reply, np.int32), **defaults | fields)


def job(group=0, rollout=0, task=None, seed=0):
    return Job(split="train", task=task, seed=seed, group=group, key=(0, 1, group, rollout))


def episode(turns, group=0):
    success = sum(turn.reward for turn in turns) > 0
    return Episode(job=job(group), goal="", turns=tuple(turns), last_observation="", success=success, end="terminated")
