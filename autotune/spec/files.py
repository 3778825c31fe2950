"""Reads files as people save them: any BOM, any line ending, gzipped or not."""

import gzip
import io
import re
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, ClassVar, TypeVar, cast

import yaml
from pydantic import BaseModel, ValidationError

from autotune.errors import InputError, suggest

MAX_SETTINGS_BYTES = 2**20
MAX_DEPTH = 20
MAX_NODES = 100_000
# Unicode, and what Windows saves in Western Europe, Russia, China, Japan and Korea. Any more are too easily confused.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252", "cp1251", "gb18030", "cp932", "cp949")
_SAMPLE_BYTES = 2**16

Model = TypeVar("Model", bound=BaseModel)


@contextmanager
def open_text(path: Path, what: str, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
    try:
        with path.expanduser().open("rb") as file:
            stream = cast(io.BufferedReader, gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file)  # noqa: SIM115
            encoding = encoding_of(_sample(stream) if file.seekable() else stream.peek(_SAMPLE_BYTES))
            yield io.TextIOWrapper(stream, encoding, errors)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"The {what} {path} is a damaged gzip file: {error}. Copy or compress it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror or error}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"The {what} {path} begins as {encoding}, but not all of it is. Save it as UTF-8.") from None


def encoding_of(sample: bytes) -> str:
    if _is_plain(sample):
        return "utf-8"
    import chardet

    return chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"] or "utf-8"


def _sample(stream: IO[bytes]) -> bytes:
    """The first lines that tell encodings apart, however late they come."""
    blocks = iter(lambda: stream.read(_SAMPLE_BYTES) + stream.readline(_SAMPLE_BYTES), b"")
    found = next((block for block in blocks if not _is_plain(block)), b"")
    stream.seek(0)
    return b"".join(line for line in found.splitlines(keepends=True) if not _is_plain(line))


def _is_plain(data: bytes) -> bool:
    return data.isascii() and b"\0" not in data


def is_too_deep(value: object, levels: int) -> bool:
    """YAML's aliases can make a small file hold very many values, so those are counted too."""
    level = [value]
    for _ in range(levels):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if sum(map(len, nested)) > MAX_NODES:
            return True
        if not (level := [child for children in nested for child in children]):
            return False
    return True


class Spelled(float):
    """A number that keeps its spelling, for where it is a name: revision 1.10 is not 1.1."""

    text: str

    def __str__(self) -> str:
        return self.text


class _Loader(yaml.SafeLoader):
    """Keeps text as text: 0123456, 1:30, off and a date. Refuses a repeated key, of which YAML lets the last win."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_spelled(self, node: yaml.ScalarNode) -> float:
        number = Spelled(self.construct_yaml_float(node))
        number.text = node.value
        return number

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        """Reads [2,048, 4,096] as two numbers with thousands separators."""
        items: list[yaml.Node] = node.value
        tight = {n for n in range(1, len(items)) if items[n].start_mark.index == items[n - 1].end_mark.index + 1}
        pairs = [f"{items[n - 1].value},{items[n].value}" for n in sorted(tight) if node.flow_style]
        if pairs and all(re.fullmatch(r"\d{1,3},\d{3}", pair) for pair in pairs):
            if any(",0" in pair for pair in pairs):
                groups = "".join(f"{'' if n in tight else ' '}{item.value}" for n, item in enumerate(items))
                return [int(text) if text.isdecimal() else text for text in groups.split()]
            if len(tight) < len(items) - 1:
                problem = f"{pairs[0]} may be one number or two, so leave out its comma or put a space after it"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return super().construct_sequence(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+)",
    "float": r"-?(0|[1-9][0-9]*)?\.[0-9]+([eE][-+][0-9]+)?",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_spelled)


def read_text(path: Path, what: str) -> str:
    with open_text(path, what) as file:
        text = file.read(MAX_SETTINGS_BYTES + 1)
    if len(text) > MAX_SETTINGS_BYTES:
        raise InputError(f"The {what} {path} is over the limit of 1 MiB. Check that it is the right file.")
    return text


def read_settings(path: Path, what: str) -> dict[str, Any]:
    """The mapping in a YAML or JSON file."""
    return parse_settings(read_text(path, what), what, path)


def parse_settings(text: str, what: str, path: object) -> dict[str, Any]:
    too_deep = InputError(f"The {what} {path} has over {MAX_DEPTH} levels or {MAX_NODES:,} values. Flatten it.")
    try:
        # JSON may be indented with tabs, which YAML forbids.
        source = text.replace("\t", " ") if text.lstrip().startswith("{") else text
        source = "\n".join(line.rstrip() for line in source.replace("\xa0", " ").split("\n"))
        documents = [found for found in yaml.load_all(source, _Loader) if found is not None]
    except RecursionError:
        raise too_deep from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(f"{place}: {problem}. Write `key: value` lines, indented with spaces.") from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"The {what} {path} must hold one set of `key: value` lines.")
    if is_too_deep(documents[0], MAX_DEPTH):
        raise too_deep
    return {str(key): value for key, value in documents[0].items()}


def field_names(settings: dict[Any, Any]) -> dict[str, Any]:
    """`Input-Tokens`, `input tokens` and `--input-tokens` all name the field `input_tokens`."""
    fields = {"_".join(str(key).lower().replace("-", " ").split()): value for key, value in settings.items()}
    if len(fields) < len(settings):
        raise InputError(f"One of these settings is given twice, in two spellings: {', '.join(map(str, settings))}.")
    return fields


def validate(model: type[Model], settings: dict[str, Any], source: object = None) -> Model:
    """Build a pydantic model, turning its complaints into one plain message."""
    prefix = f"{source}: " if source else ""
    settings = {key: str(value) if isinstance(value, Spelled) else value for key, value in settings.items()}
    try:
        return model.model_validate({key: value for key, value in field_names(settings).items() if value is not None})
    except InputError as error:
        raise InputError(f"{prefix}{error}") from None
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            name = ".".join(map(str, problem["loc"]))
            if problem["type"] == "extra_forbidden":
                problems.append(f"Unknown setting {name}. {suggest(name, model.model_fields)}")
            elif problem["type"] == "missing":
                problems.append(f"The setting {name} is missing. Add it.")
            else:
                problems.append(f"{name}: {problem['msg']}, not {problem['input']!r:.80}.")
        raise InputError(prefix + " ".join(problems)) from None
