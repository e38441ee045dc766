"""Reading and writing Hugging Face model folders."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from agentrl_models.config import Architecture, ModelError, Tensor
from agentrl_models.decoder import Decoder
from agentrl_models.sharding import weight_shardings

Source = str | os.PathLike[str]

# Everything but the weights: the configs, the tokenizer and the chat template.
METADATA = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
]
INDEX = "model.safetensors.index.json"


class _Quiet(tqdm):
    """No progress bar."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def locate(source: Source, *, weights: bool = True) -> Path:
    """The folder of a local model, or of a hub model after downloading what is not cached."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    patterns = [*METADATA, INDEX, "model*.safetensors"] if weights else METADATA
    try:
        return Path(snapshot_download(str(source), allow_patterns=patterns, tqdm_class=None if weights else _Quiet))
    except (OSError, ValueError) as error:
        raise ModelError(f"{str(source)!r} is not a folder, and the hub did not serve it: {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error


def read_architecture(folder: Path) -> Architecture:
    return Architecture.from_huggingface(_read_json(folder / "config.json"))


def read_stop_ids(folder: Path) -> set[int]:
    """Every end-of-sequence id that the model's configs name."""
    paths = [folder / "config.json", folder / "generation_config.json"]
    values = [_read_json(path).get("eos_token_id") for path in paths if path.exists()]
    return {int(token) for value in values if value is not None for token in np.ravel(value)}


def copy_metadata(folder: Path, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    for path in (path for pattern in METADATA for path in folder.glob(pattern) if path.is_file()):
        shutil.copyfile(path, destination / path.name)


def _source_names(architecture: Architecture, tensor: Tensor) -> list[str]:
    return [tensor.source.format(layer) for layer in range(architecture.layers if tensor.stacked else 1)]


def _open_tensors(folder: Path) -> dict[str, Any]:
    """The open file of each tensor in the folder."""
    sharded = (folder / INDEX).exists() and not (folder / "model.safetensors").exists()
    names = set(_read_json(folder / INDEX)["weight_map"].values()) if sharded else {"model.safetensors"}
    files: dict[str, Any] = {}
    for name in sorted(names):
        try:
            file = safe_open(folder / name, framework="numpy")
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read the weights in {folder / name}: {error}") from error
        files |= dict.fromkeys(file.keys(), file)
    return files


def load(
    source: Source, *, dtype: str = "bfloat16", remat: bool = False, mesh: jax.sharding.Mesh | None = None
) -> Decoder:
    """Load a hub model or a folder. The weights are float32 whatever `dtype`, which is that of the products."""
    architecture = read_architecture(locate(source, weights=False))  # refuse before downloading any weights
    folder = locate(source)
    files, tensors = _open_tensors(folder), architecture.tensors()

    expected = {name for tensor in tensors.values() for name in _source_names(architecture, tensor)}
    stored = {name for name in files if not name.endswith("rotary_emb.inv_freq")}
    if missing := expected - stored:
        raise ModelError(f"{folder} lacks {len(missing)} tensors that its config needs, such as {min(missing)}")
    if unused := stored - expected - {"lm_head.weight"}:
        raise ModelError(f"{folder} has {len(unused)} tensors that its config has no place for, such as {min(unused)}")

    def read(name: str) -> np.ndarray:
        return files[name].get_tensor(name)

    if "lm_head.weight" in stored - expected and (read("lm_head.weight") != read(tensors["embed"].source)).any():
        raise ModelError(f"lm_head.weight in {folder} differs from the embedding; set tie_word_embeddings to false")

    def assemble(tensor: Tensor) -> np.ndarray:
        value = np.empty(architecture.shape(tensor), np.float32)
        for name, part in _parts(architecture, tensor, value).items():
            if (found := read(name)).shape != part.shape:
                raise ModelError(f"{name} in {folder} has shape {found.shape}, but its config implies {part.shape}")
            part[...] = found
        return value

    places = weight_shardings(architecture, mesh) if mesh else {}
    weights = {name: jax.device_put(assemble(tensor), places.get(name)) for name, tensor in tensors.items()}
    return Decoder(architecture, weights, dtype=dtype, remat=remat)


def _parts(architecture: Architecture, tensor: Tensor, value: np.ndarray) -> dict[str, np.ndarray]:
    """Views of one of our weights under Hugging Face's names and layout."""
    parts = [layer.T for layer in value] if tensor.stacked else [value]
    return dict(zip(_source_names(architecture, tensor), parts, strict=True))


def check_empty(destination: Path) -> None:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise ModelError(f"{destination} already exists and is not an empty folder; choose another")


def export(model: Decoder, destination: Source, *, base: Source) -> None:
    """Write a float32 folder that transformers loads, with the config and tokenizer of the model `base`."""
    architecture, folder, destination = model.architecture, locate(base, weights=False), Path(destination)
    if read_architecture(folder) != architecture:
        raise ModelError(f"{base} does not have the architecture of the model to export")
    check_empty(destination)
    copy_metadata(folder, destination)
    # transformers would otherwise round the weights to the base's dtype, which undoes small updates.
    config = _read_json(folder / "config.json") | {"dtype": "float32", "torch_dtype": "float32"}
    (destination / "config.json").write_text(json.dumps(config, indent=2))
    parts = {
        source: np.ascontiguousarray(part, np.float32)
        for name, tensor in architecture.tensors().items()
        for source, part in _parts(architecture, tensor, np.asarray(model.weights[name])).items()
    }
    save_file(parts, destination / "model.safetensors", metadata={"format": "pt"})
