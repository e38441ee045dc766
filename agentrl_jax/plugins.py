"""Finding a class or function by a built-in name, `package.module:name` or `path/file.py:name`."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from agentrl_jax.errors import RunError, nearest


def check_name(name: str, built_in: Mapping[str, str], key: str) -> None:
    if ":" not in name and name not in built_in:
        hint = f"is not built in; {nearest(name, built_in)}" if built_in else "has no colon."
        raise RunError(f"{key}={name!r} {hint} Name your own as package.module:Name or path/file.py:Name")


def anchored(name: str, folder: Path) -> str:
    """The name with its file, if it has one, made absolute, so that it means the same from any folder."""
    file, _, attribute = name.rpartition(":")
    return f"{(folder / Path(file).expanduser()).resolve()}:{attribute}" if file.endswith(".py") else name


def resolve(name: str, built_in: Mapping[str, str], key: str) -> Any:
    """The object that the config key `key` names."""
    check_name(name, built_in, key)
    home, _, attribute = built_in.get(name, name).rpartition(":")
    if home.endswith(".py") and not Path(home).is_file():
        raise RunError(f"{key}={name!r}: there is no file {home}")
    try:
        module = _import_file(Path(home).resolve()) if home.endswith(".py") else importlib.import_module(home)
    except Exception as error:
        raise RunError(f"{key}={name!r}: importing {home} failed with {describe(error)}") from error
    if not hasattr(module, attribute):
        raise RunError(f"{key}={name!r}: {home} has no {attribute!r}; {nearest(attribute, dir(module))}")
    return getattr(module, attribute)


def describe(error: BaseException) -> str:
    """An exception from a user's code, with the line that raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "importlib" not in frame.filename]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _import_file(path: Path) -> ModuleType:
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"  # never shadows an installed module
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # the file may import its neighbours
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
