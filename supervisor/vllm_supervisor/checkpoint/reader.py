"""Finds a checkpoint on disk and checks it, reading only its config, index and headers."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from vllm_supervisor.checkpoint.rules import Inventory, finding, judge
from vllm_supervisor.checkpoint.safetensors import read_header, read_json
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.records import Diagnosis, plain_diagnosis
from vllm_supervisor.util.files import BadFileError, open_regular

_REPOSITORY = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)?")
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-0*(\d{1,4})\.safetensors)")
_LARGEST_CONFIG = 50_000_000
_OTHER_FORMATS = {".bin", ".pt", ".pth", ".gguf", ".tensors"}
_OTHER_LAYOUTS = {
    "adapter_config.json": "a LoRA adapter",
    "model_index.json": "a Diffusers pipeline",
    "model-rank-*": "a checkpoint split by rank",
}
# vLLM and its plugins also read the quantisation method from these files.
_QUANTIZATION_FILES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quant_model_description.json",
)


class _ProblemFoundError(Exception):
    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis


def locate(
    model: str, environ: Mapping[str, str], revision: str = "main", cache: str | None = None
) -> Path | None:
    """Return the model's path if it exists, or else its snapshot in the Hugging Face cache."""
    with suppress(OSError, ValueError, RuntimeError):
        if Path(model).expanduser().exists():
            return Path(model).expanduser()
        if _REPOSITORY.fullmatch(model):
            repository = Path(cache or _hub_cache(environ)) / f"models--{model.replace('/', '--')}"
            reference = repository / "refs" / revision
            commit = _commit_in(reference) if reference.is_file() else revision
            if (repository / "snapshots" / commit).is_dir():
                return repository / "snapshots" / commit
    return None


def size_of_weights(path: Path) -> int:
    """Return the bytes of the safetensors files that would be loaded, or 0 if that is unknown."""
    with suppress(OSError, _ProblemFoundError):
        names = sorted(entry.name for entry in path.iterdir())
        return sum(
            (path / name).stat().st_size for name in _shards(path, names, _is_mistral(names))
        )
    return 0


def not_found(model: str) -> Diagnosis:
    return finding(
        FaultKind.MODEL_UNAVAILABLE,
        f"{model} is neither a folder nor a model in the local Hugging Face cache",
        "The check never downloads anything.",
        "Check the path, or HF_HOME. To fetch a model, run `hf download MODEL`.",
    )


def check(path: Path) -> Diagnosis:
    """Return the checkpoint's first problem, or a diagnosis of kind `none` if it has none."""
    try:
        with _reading(path):
            return _check_folder(path) if path.is_dir() else _check_file(path)
    except _ProblemFoundError as found:
        return found.diagnosis
    except MemoryError:
        return _no_problem("The checkpoint was not checked: there is too little memory to read it.")


def _check_file(path: Path) -> Diagnosis:
    if path.suffix == ".safetensors":
        read_header(path)
        return _no_problem("The file is complete. Give its folder to compare it with config.json.")
    open_regular(path).close()
    if path.suffix not in _OTHER_FORMATS:
        raise BadFileError("is not a checkpoint; give the model's folder")
    return _no_problem(
        f"The file is not a Git LFS pointer. The check does not read inside a {path.suffix} file."
    )


def _check_folder(folder: Path) -> Diagnosis:
    names = sorted(entry.name for entry in folder.iterdir())
    is_mistral = _is_mistral(names)
    others = [name for name in names if Path(name).suffix in _OTHER_FORMATS]
    for marker, what in _OTHER_LAYOUTS.items():
        if fnmatch.filter(names, marker) and ("config.json" not in names or "*" in marker):
            return _no_problem(f"This is {what}, which the check does not read.")
    has_own_config = "params.json" in names or any(name.endswith(".gguf") for name in others)
    config = {}
    if not is_mistral and ("config.json" in names or not has_own_config):
        with _reading(folder / "config.json"):
            config = read_json(folder / "config.json", _LARGEST_CONFIG)

    shards = _shards(folder, names, is_mistral)
    if not shards:
        if not (weights := [name for name in others if name != "training_args.bin"]):
            raise BadFileError("holds no weights")
        for name in weights:
            with _reading(folder / name):
                open_regular(folder / name).close()
        return _no_problem("The weights are not safetensors, so only their presence was checked.")

    inventory = Inventory(config, is_mistral or any(n in names for n in _QUANTIZATION_FILES))
    for name in shards:
        with _reading(folder / name):
            _add_to_inventory(inventory, folder / name)
    files = f"{len(shards)} safetensors files" if len(shards) > 1 else shards[0]
    return judge(inventory) or _no_problem(f"No problem was found in the config and in {files}.")


def _is_mistral(names: list[str]) -> bool:
    """vLLM prefers Mistral's own format where a repository has both."""
    return "params.json" in names and bool(fnmatch.filter(names, "consolidated*.safetensors"))


def _shards(folder: Path, names: list[str], is_mistral: bool) -> list[str]:
    """Return the names of the files that vLLM would load, even those that are missing."""
    index = f"{'consolidated' if is_mistral else 'model'}.safetensors.index.json"
    if index in names:
        with _reading(folder / index):
            weight_map = read_json(folder / index).get("weight_map")
            if not isinstance(weight_map, dict) or not weight_map:
                raise BadFileError("has no weight_map")
            listed = sorted(set(map(str, weight_map.values())))
            if any(name.startswith("/") or ".." in name.split("/") for name in listed):
                raise BadFileError("names a file outside its folder")
        return listed
    present = {
        name
        for name in names
        if name.endswith(".safetensors")
        and not name.startswith(".")
        and (name.startswith("consolidated") or not is_mistral)
    }
    # Without an index, the file names give the number of shards. A few models count from 0.
    for stem, width, tail, count in {
        (match[1], len(match[2]), match[3], int(match[4]))
        for match in filter(None, map(_SHARD.fullmatch, present))
    }:
        numbers = range(count) if f"{stem}{0:0{width}}{tail}" in present else range(1, count + 1)
        present |= {f"{stem}{number:0{width}}{tail}" for number in numbers}
    return sorted(present)


def _add_to_inventory(inventory: Inventory, shard: Path) -> None:
    header = read_header(shard)
    metadata = header.pop("__metadata__", None)
    inventory.saved_by_mlx |= isinstance(metadata, dict) and metadata.get("format") == "mlx"
    for name, entry in header.items():
        dtype, shape = entry.get("dtype"), entry.get("shape")
        if not (isinstance(dtype, str) and isinstance(shape, list)) or {*map(type, shape)} - {int}:
            raise BadFileError("has a malformed header: a tensor lacks its type or shape")
        inventory.add(name, dtype, shape)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn an error in reading this file into a diagnosis that ends the check."""
    try:
        yield
    except (BadFileError, OSError) as error:
        problem = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else str(error)
        advice = "Download or copy it again."
        if "LFS" in problem:
            advice = "Install Git LFS and run `git lfs pull`, or use `hf download`."
        elif "cannot be read" in problem:
            advice = "Check its permissions, and the volume that it is on."
        cause, explanation = (
            f"{path.name or path} {problem}",
            "The engine cannot load the checkpoint as it is.",
        )
        raise _ProblemFoundError(
            finding(FaultKind.MODEL_UNAVAILABLE, cause, explanation, advice)
        ) from None


def _no_problem(explanation: str) -> Diagnosis:
    return replace(plain_diagnosis(FaultKind.NONE, None, None), explanation=explanation)


def _commit_in(reference: Path) -> str:
    with reference.open() as file:
        return file.read(256).strip()


def _hub_cache(environ: Mapping[str, str]) -> Path:
    if explicit := environ.get("HF_HUB_CACHE") or environ.get("HUGGINGFACE_HUB_CACHE"):
        return Path(explicit).expanduser()
    home = environ.get("HF_HOME") or Path(
        environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"
    )
    return Path(home, "hub").expanduser()
