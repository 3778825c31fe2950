"""A model's files: in a folder, or on the Hugging Face hub at a pinned revision."""

import json
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal, get_args

import psutil

from autotune.errors import AutotuneError, InputError
from autotune.sizing.draft import Draft, read_draft
from autotune.sizing.model import Model, read_model
from autotune.sizing.task import task_of
from autotune.sizing.tensors import Tensor
from autotune.spec.files import open_text

_TIMEOUT_S = 10
_READERS, _BLOCK_BYTES = 8, 2**24  # As in the prefetchers of vLLM and SGLang.
_NEVER_LOADED = [
    "original/*",
    "onnx/*",
    "metal/*",
    "*.gguf",
    "*.onnx",
    "*.h5",
    "*.msgpack",
    "*.ot",
    "*.tflite",
    "*.pth",
]
_BITS = re.compile(r"\d+")
# By the start of their files' names: Hugging Face's, and Mistral's own.
Format = Literal["model", "consolidated"]


@dataclass(frozen=True)
class Source:
    """`name` is a hub id with its commit in `revision`, or a folder's absolute path."""

    name: str
    revision: str | None = None
    checkpoint_bytes: int | None = None
    # Whether `download` also reads the weights into the page cache.
    prefetch: bool = False
    # Which to take of a repository that holds its weights in both formats.
    formats: frozenset[Format] = frozenset({"model", "consolidated"})

    @property
    def is_local(self) -> bool:
        return self.name.startswith("/")


def locate(name: str, revision: str | None = None) -> Source:
    path = Path(name).expanduser()
    if path.is_file() and path.name == "config.json":
        path = path.parent
    if path.is_dir():
        size = sum(file.stat().st_size for file in _shards(path) or _shards(path, "consolidated"))
        return Source(str(path.absolute()), None, size or None)
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"The model {name} is neither a folder nor a hub id such as Qwen/Qwen3-8B. Check the path.")
    from huggingface_hub import HfApi

    try:
        with _hub_errors(name):
            info = HfApi().model_info(name, revision=revision, timeout=_TIMEOUT_S)
    except AutotuneError:
        if cached := _cached(name, revision):
            return Source(name, cached.name, locate(str(cached)).checkpoint_bytes)
        raise
    counts = info.safetensors.parameters if info.safetensors else {}
    # The hub counts packed weights as if unpacked, so only floating-point tensors give a size.
    plain = all("F" in dtype for dtype in counts)
    size = sum(count * int(_BITS.findall(dtype)[0]) // 8 for dtype, count in counts.items()) if plain else 0
    return Source(name, info.sha, size or None)


def fetch(source: Source, filename: str) -> Path | None:
    """One small file of the model, or None if it has none by that name. A hub that fails does not say that."""
    if source.is_local:
        return path if (path := Path(source.name, filename)).is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    # The cache also remembers which files a commit lacks.
    if source.revision and (known := try_to_load_from_cache(source.name, filename, revision=source.revision)):
        return Path(known) if isinstance(known, str) else None
    with _hub_errors(source.name), suppress(errors.RemoteEntryNotFoundError):
        try:
            return Path(hf_hub_download(source.name, filename, revision=source.revision))
        except errors.LocalEntryNotFoundError as error:
            cause, cached = error.__cause__, _cached(source.name, source.revision)
            status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
            # A mirror says only 404. With no route to the hub, an engine too has only what was downloaded.
            if status != 404 and (status or not (cached and _has_weights(cached))):
                raise OSError(f"{filename} is not in the cache, and asking for it gave: {cause}") from None
    return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        with open_text(path, "model file") as file:
            settings = json.load(file)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Fetch it again from the model's repository.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold a JSON object. Fetch it again from the model's repository.")
    return settings


def describe(source: Source) -> Model:
    settings, scheme = _config(source), fetch(source, "hf_quant_config.json")
    model = read_model(settings, source.checkpoint_bytes, read_tensors(source), read_json(scheme) if scheme else None)
    model = replace(model, task=task_of(settings, has_pooling=fetch(source, "modules.json") is not None))
    if model.task != "generate" and (path := fetch(source, "sentence_bert_config.json")):
        longest = read_json(path).get("max_seq_length")  # vLLM serves no more than this.
        return replace(model, max_context=longest) if isinstance(longest, int) else model
    return model


def describe_draft(name: str, target: Model) -> Draft:
    source = locate(name)
    return read_draft(source.name, source.revision, _config(source), describe(source), target)


def _config(source: Source) -> dict[str, Any]:
    if (path := fetch(source, "config.json")) is None:
        raise InputError(f"{source.name} has no config.json. Give a model in the Hugging Face format.")
    return read_json(path)


def read_tensors(source: Source) -> list[Tensor]:
    """From the headers of its safetensors files; none where those cannot be read."""
    from huggingface_hub import HfApi, parse_local_safetensors_file_metadata
    from huggingface_hub.utils.tqdm import disable_progress_bars

    folder = Path(source.name) if source.is_local else _cached(source.name, source.revision)
    try:
        with _hub_errors(source.name), disable_progress_bars():
            if folder and _is_whole(folder):
                files = list(map(parse_local_safetensors_file_metadata, _shards(folder)))
            elif source.is_local:
                files = []
            else:
                found = HfApi().get_safetensors_metadata(source.name, revision=source.revision, timeout=_TIMEOUT_S)
                files = list(found.files_metadata.values())
    except AutotuneError:
        return []
    tensors = {name: tensor for file in files for name, tensor in file.tensors.items()}
    return [
        Tensor(name, tensor.dtype, tensor.parameter_count, tensor.data_offsets[1] - tensor.data_offsets[0])
        for name, tensor in tensors.items()
    ]


def _shards(folder: Path, format: Format = "model", suffix: str = "safetensors") -> list[Path]:
    files = (file for file in folder.glob(f"*.{suffix}") if file.exists())
    return [file for file in files if file.name.startswith("consolidated") == (format == "consolidated")]


def _is_whole(folder: Path, format: Format = "model", suffix: str = "safetensors") -> bool:
    """Whether it holds weights, and as many shards as their names and their index say."""
    shards = _shards(folder, format, suffix)
    counts = [int(match[1]) for file in shards if (match := re.search(r"of-(\d+)", file.name))]
    for index in _shards(folder, format, f"{suffix}.index.json"):
        counts.append(len(set(read_json(index).get("weight_map", {}).values())))
    return len(shards) >= max([1, *counts])


def download(source: Source) -> str:
    """The folder that holds the weights, fetched first if this machine lacks them."""
    folder = _download(source)
    if source.prefetch:
        held = (_shards(Path(folder), each) for each in [*sorted(source.formats), *get_args(Format)])
        _prefetch(next(filter(None, held), []))
    return folder


def _prefetch(files: list[Path]) -> None:
    """Weights that do not fit the free RAM would push each other out of the cache."""

    def read(path: Path) -> None:
        with suppress(OSError), path.open("rb") as file:  # The engine reports a file that cannot be read.
            while file.read(_BLOCK_BYTES):
                pass

    if sum(file.stat().st_size for file in files) < psutil.virtual_memory().available:
        with ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(read, files))


def _download(source: Source) -> str:
    if source.is_local:
        return source.name
    from huggingface_hub import HfApi, constants, snapshot_download, try_to_load_from_cache

    try:
        with _hub_errors(source.name):
            info = HfApi().model_info(source.name, revision=source.revision, files_metadata=True, timeout=_TIMEOUT_S)
    except AutotuneError:
        if (cached := _cached(source.name, source.revision)) and _has_weights(cached, source.formats):
            return str(cached)
        raise
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    has_shards = any(fnmatch(name, "model*.safetensors") for name in sizes)
    skipped = _NEVER_LOADED + (["*.bin", "*.pt"] if has_shards else [])
    if has_shards and any(fnmatch(name, "consolidated*.safetensors") for name in sizes):
        skipped += [f"{each}*.safetensors*" for each in get_args(Format) if each not in source.formats]
    wanted = [name for name in sizes if not any(fnmatch(name, pattern) for pattern in skipped)]
    missing = [name for name in wanted if not try_to_load_from_cache(source.name, name, revision=source.revision)]
    cache = Path(constants.HF_HUB_CACHE)
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    if (needed := sum(sizes[name] for name in missing)) > free:
        raise AutotuneError(
            f"{source.name} needs {needed / 1e9:.1f} GB more in {cache}, which has {free / 1e9:.1f} GB free. "
            "Make room, or point HF_HOME at a larger disk."
        )
    with _hub_errors(source.name):
        return str(snapshot_download(source.name, revision=source.revision, ignore_patterns=skipped))


def _cached(name: str, revision: str | None) -> Path | None:
    """The model's folder in the hub's cache."""
    from huggingface_hub import constants, try_to_load_from_cache

    if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
        return Path(config).parent
    # A download by commit, as ours are, leaves no record of where the main branch stood.
    configs = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").glob("snapshots/*/config.json")
    folders = [] if revision else [each.parent for each in configs]
    return max(folders, key=lambda folder: (_has_weights(folder), folder.stat().st_mtime), default=None)


def _has_weights(folder: Path, formats: frozenset[Format] = frozenset()) -> bool:
    """Whole, and in each of these formats of which it holds a part."""
    whole = {each for each in get_args(Format) if _is_whole(folder, each) or _is_whole(folder, each, "bin")}
    return bool(whole) and all(each in whole for each in formats if _shards(folder, each))


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise AutotuneError(f"{name} is gated. Accept its licence on the hub, and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no such revision. Check --revision.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"The model {name} is neither a folder nor on the hub. Check it, or set HF_TOKEN if it is private."
        ) from None
    except Exception as error:  # noqa: BLE001  The hub's HTTP library, and so its errors, change between releases.
        problem = str(error).strip().partition("\n")[0].rstrip(".")
        raise AutotuneError(
            f"Cannot get {name} from the hub: {problem}. "
            "Check the name, the network and HF_TOKEN, or give the model as a folder."
        ) from None
