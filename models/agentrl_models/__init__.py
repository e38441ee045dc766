"""A Flax NNX decoder for Qwen2, Qwen3 and Llama checkpoints, with Hugging Face import and export."""

from agentrl_models.config import Architecture, ModelError
from agentrl_models.decoder import Decoder, Weights
from agentrl_models.huggingface import export, load

__all__ = ["Architecture", "Decoder", "ModelError", "Weights", "export", "load"]
