"""The settings of a study. A field has the name of its flag."""

import hashlib
import json
import os
import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from autotune.errors import InputError
from autotune.records import Knobs
from autotune.spec.address import url_of, without_secrets
from autotune.spec.cluster import ClusterSpec, baseline_source
from autotune.spec.columns import parse_columns
from autotune.spec.deployed.read import file_of, read_deployed
from autotune.spec.deployed.record import Deployed
from autotune.spec.files import field_names, read_settings, validate
from autotune.spec.limits import Statistic, format_limits, parse_limits, parse_seconds
from autotune.spec.presets import PRESETS
from autotune.spec.prices import Prices, parse_prices
from autotune.spec.space import Knob, parse_pins, parse_space

MAX_LOAD = 20_000
MAX_IMAGES, MAX_IMAGE_SIDE = 64, 8192
MAX_DEMAND = 1_000_000
NAME = re.compile(r"\w[\w.-]{0,99}")

# Settings that may change when a study resumes: they do not alter what a trial measures.
_ADJUSTABLE = {"budget", "trials", "name", "dir", "storage", "ray_address", "gpu_price", "stall_timeout"}
_ADJUSTABLE |= {"engine_path", "runtime", "prefetch", "demand"}
_LISTS_OF_MODELS = ("checkpoint", "draft")


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _duration(value: object, info: ValidationInfo) -> str:
    parse_seconds(value, str(info.field_name))
    return str(value)


Word = BeforeValidator(_lower)
Duration = Annotated[str, BeforeValidator(_duration)]
Tokens = Annotated[int, Field(ge=1, le=10_000_000)]


class TrafficSpec(BaseModel):
    """The requests to send, and the limits that their latency must keep."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, hide_input_in_errors=True
    )

    workload: str = "chat"
    # A server's address as it was given, of which `workload` keeps what is no secret.
    workload_url: Annotated[str | None, Field(repr=False, exclude=True)] = None
    columns: Annotated[dict[str, str], BeforeValidator(parse_columns)] = {}
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    think_time: str | None = None
    image_size: str | None = None
    images_per_request: Annotated[int, Field(ge=1, le=MAX_IMAGES)] | None = None
    arrivals: Annotated[Literal["closed", "poisson", "bursty", "trace"] | None, Word] = None
    concurrency: Annotated[int, Field(ge=1, le=MAX_LOAD)] | None = None
    rate: Annotated[float, Field(gt=0, le=MAX_LOAD)] | None = None
    slo: str | None = None
    tokenizer: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    probe_time: Duration | None = None
    stall_timeout: Duration = "5m"

    @model_validator(mode="before")
    @classmethod
    def _keep_login_apart(cls, settings: Any) -> Any:
        given = settings.get("workload") if isinstance(settings, dict) else None
        url = url_of(given) if isinstance(given, str) else None
        return settings | {"workload": without_secrets(url), "workload_url": url} if url else settings

    @field_validator("workload", mode="before")
    @classmethod
    def _workload(cls, value: object) -> str:
        return str(_lower(value) if _lower(value) in list(PRESETS) else value)

    @field_validator("think_time")
    @classmethod
    def _think_time(cls, value: str | None) -> str | None:
        if value is None or re.fullmatch(r"0+(\.0*)?\s*[a-z]*", value.strip().lower()):
            return value and "0"
        parse_seconds(value, "think_time")
        return value

    @field_validator("image_size")
    @classmethod
    def _image_size(cls, value: str | None) -> str | None:
        if value is None:
            return None
        sides = re.fullmatch(r"\s*(\d{1,5})(?:\s*[xX*,\N{MULTIPLICATION SIGN}]\s*(\d{1,5}))?\s*", value)
        if not sides or not all(1 <= int(side) <= MAX_IMAGE_SIDE for side in sides.groups(sides[1])):
            raise InputError(f"image_size: {value!r} is not a size. Write 1024x768, with sides up to {MAX_IMAGE_SIDE}.")
        return "x".join(sides.groups(sides[1]))

    @field_validator("slo", mode="before")
    @classmethod
    def _slo(cls, value: object) -> str | None:
        if isinstance(value, dict):
            value = [f"{name}={bound}" for name, bound in value.items()]
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value or "")
        return format_limits(parse_limits(text)) or None

    @model_validator(mode="after")
    def _columns_of_a_file(self) -> Self:
        if self.columns and (self.workload in PRESETS or self.workload_url):
            raise InputError(f"--columns says how to read a file, and {self.workload} is none. Add --workload FILE.")
        return self

    @model_validator(mode="after")
    def _one_load(self) -> Self:
        if self.concurrency and self.pattern != "closed":
            raise InputError("A concurrency is a closed loop, and a rate or arrivals an open one. Give one of them.")
        if self.rate and self.pattern == "closed":
            raise InputError("A closed loop has a concurrency, not a rate. Use poisson, bursty or trace arrivals.")
        return self

    @property
    def pattern(self) -> str:
        return self.arrivals or ("poisson" if self.rate else "closed")

    @property
    def think_s(self) -> float | None:
        if self.think_time is None:
            return None
        return 0.0 if self.think_time == "0" else parse_seconds(self.think_time, "think_time")

    @property
    def image_pixels(self) -> tuple[int, int] | None:
        width, _, height = (self.image_size or "").partition("x")
        return (int(width), int(height)) if width else None

    @property
    def stall_s(self) -> float:
        return parse_seconds(self.stall_timeout, "stall_timeout")


class StudySpec(TrafficSpec, ClusterSpec):
    model: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    gpus: Annotated[int, Field(ge=0, le=4096)] | None = None
    gpu_type: str | None = None
    engine: list[str] = []
    engine_path: list[str] = []
    image: list[str] = []
    runtime: Annotated[Literal["docker", "podman", "host"] | None, Word] = None
    budget: Duration = "1h"
    trials: Annotated[int, Field(ge=1)] | None = None
    objective: Annotated[Literal["goodput", "throughput", "latency", "energy"], Word] = "goodput"
    latency: str = "e2e_p50"
    context: Tokens | None = None
    baseline: str | None = None
    # What was read from `baseline`, of which that keeps only the engine's command.
    deployed: Deployed | None = None
    checkpoint: list[Annotated[str, Field(min_length=1)]] = []
    draft: list[Annotated[str, Field(min_length=1)]] = []
    set: Annotated[Knobs, BeforeValidator(parse_pins)] = {}
    space: Annotated[dict[str, Knob], BeforeValidator(parse_space)] = {}
    sampler: Annotated[Literal["guided", "tpe", "random", "grid"], Word] = "guided"
    lossless: bool = False
    quality_tolerance: Annotated[float, Field(ge=0)] = 0.05
    gpu_price: Prices | None = None
    demand: Annotated[float, Field(gt=0, le=MAX_DEMAND)] | None = None
    name: str | None = None
    dir: Path = Path("runs")
    storage: Annotated[str | None, Field(repr=False, exclude=True)] = None
    ray_address: str | None = None
    prefetch: bool = False

    @field_validator("engine", mode="before")
    @classmethod
    def _engines(cls, value: object) -> list[str]:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return list(dict.fromkeys(re.findall(r"[^\s,;]+", text.lower())))

    @field_validator("engine_path", "image", mode="before")
    @classmethod
    def _paths(cls, value: object) -> list[str]:
        if isinstance(value, dict):
            lists = {name: each if isinstance(each, list) else [each] for name, each in value.items()}
            return [f"{_lower(name)}={each}" for name, given in lists.items() for each in given]
        return list(map(str, value if isinstance(value, list | tuple) else [value]))

    @field_validator("checkpoint", "draft", mode="before")
    @classmethod
    def _names(cls, value: object) -> list[str]:
        return list(dict.fromkeys(map(str, value if isinstance(value, list | tuple) else [value])))

    @field_validator("gpu_type", mode="before")
    @classmethod
    def _cards(cls, value: object) -> object:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else value

    @field_validator("gpu_price", mode="before")
    @classmethod
    def _prices(cls, value: object) -> Prices | None:
        return None if value is None else parse_prices(value)

    @model_validator(mode="before")
    @classmethod
    def _open_arrivals(cls, settings: Any) -> Any:
        """A demand does not wait for answers, so it is measured in an open loop unless `arrivals` says otherwise."""
        given = settings if isinstance(settings, dict) else {}
        is_implied = given.get("demand") and not (given.get("arrivals") or given.get("concurrency"))
        return settings | {"arrivals": "poisson"} if is_implied else settings

    @field_validator("latency")
    @classmethod
    def _latency(cls, value: str) -> str:
        return Statistic.parse(value).name

    @model_validator(mode="before")
    @classmethod
    def _read_baseline(cls, settings: Any) -> Any:
        """`baseline` keeps only the engine's command, without secrets. It names the model, unless `model` does."""
        given = settings.get("baseline") if isinstance(settings, dict) else None
        if not isinstance(given, str | Path) or not str(given).strip():
            return settings
        earlier = settings.get("deployed") and Deployed.model_validate(settings["deployed"])
        if earlier and earlier.command == given:
            deployed = earlier
        else:
            inside, chart = _lower(settings.get("runtime")) == "host", settings.get("chart")
            deployed = read_deployed(baseline_source(str(given), settings), inside=inside, chart=chart and str(chart))
        if not (model := settings.get("model") or deployed.model):
            raise InputError("The baseline names no model. Put it after the engine's own words, or add --model.")
        return settings | {"baseline": deployed.command, "deployed": deployed, "model": model}

    @field_validator("name")
    @classmethod
    def _folder_name(cls, value: str | None) -> str | None:
        if value is not None and not NAME.fullmatch(value):
            raise InputError(f"name: {value!r} cannot name a folder. Use up to 100 letters, digits, dots and dashes.")
        return value

    @field_validator("storage")
    @classmethod
    def _database(cls, value: str | None) -> str | None:
        if value is not None and not re.match(r"(postgres(ql)?(\+\w+)?|sqlite)://", value):
            raise InputError("storage: give a URL such as postgresql://user@host/database.")
        return value

    @model_validator(mode="after")
    def _objective_fits(self) -> Self:
        has_load = bool(self.concurrency or self.rate)
        if self.demand and (has_load or self.objective == "latency"):
            raise InputError(
                "For a demand, the study searches for the load that one replica can take. "
                "Drop --rate, --concurrency and --objective latency, and give your limits with --slo."
            )
        if self.objective == "latency" and not has_load:
            raise InputError("The latency objective needs the load to serve. Add --concurrency N or --rate R.")
        if self.objective != "latency" and has_load:
            raise InputError(
                f"The {self.objective} objective searches for the load. Drop --concurrency and --rate, "
                "or use --objective latency."
            )
        if self.objective == "throughput" and self.slo:
            raise InputError("The throughput objective has no limits. Drop --slo, or use --objective goodput.")
        return self

    @classmethod
    def from_file(cls, path: str | Path, **overrides: Any) -> Self:
        """Read a study file. `overrides` win over it, and their pins are added to its own."""
        settings = anchored(read_settings(Path(path), "study file"), Path(path).parent)
        return validate(cls, merged(settings, overrides), path)

    def with_absolute_paths(self) -> Self:
        """So that the study, and the commands that it exports, mean the same from any working folder."""
        given = {
            "model": self.model,
            "tokenizer": self.tokenizer,
            "workload": self.workload not in PRESETS and self.workload,
        }
        paths = {name: _absolute(value) for name, value in given.items() if isinstance(value, str) and value}
        lists = {name: list(map(_absolute, getattr(self, name))) for name in _LISTS_OF_MODELS}
        return self.model_copy(update=paths | lists)

    @property
    def pattern(self) -> str:
        """Real requests do not wait for each other, so a load within limits is searched for under Poisson arrivals."""
        has_limits = self.objective in ("goodput", "energy") and not self.concurrency
        return self.arrivals or ("poisson" if self.rate or has_limits else "closed")

    @property
    def budget_s(self) -> float:
        return parse_seconds(self.budget, "budget")

    @property
    def folder(self) -> Path:
        """Without a name, each distinct study has a folder of its own, so the same command finds it again."""
        typed = {"baseline": self.deployed.typed} if self.deployed and self.deployed.typed else {}
        given = _identity(self.model_dump(mode="json", exclude_defaults=True))
        digest = hashlib.sha256(json.dumps(given | typed, sort_keys=True).encode()).hexdigest()
        slug = re.sub(r"[^a-z0-9.]+", "-", Path(self.model).name.lower()).strip("-.")[:60] or "study"
        return self.dir.expanduser() / (self.name or f"{slug}-{digest[:6]}")

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that decide what a trial measures."""
        return _identity(self.stored())

    def stored(self) -> dict[str, Any]:
        """Every setting, defaults included, so that a later change of a default leaves the study as it was."""
        return self.model_dump(mode="json", exclude={"dir"}) | {"arrivals": self.pattern}

    @classmethod
    def of_stored(cls, stored: dict[str, Any]) -> Self:
        """Only the types are checked. The rules for input may have changed since, and its files may be gone."""
        try:
            return cls.model_construct(**dict(_types_of_spec().model_validate(dict(stored))))
        except ValidationError as error:
            raise ValueError(f"its setting {error.errors()[0]['loc'][0]} is missing or damaged") from None


@cache
def _types_of_spec() -> type[BaseModel]:
    fields: dict[str, Any] = {name: (each.annotation, each.default) for name, each in StudySpec.model_fields.items()}
    return create_model("StoredSpec", **fields)


def _absolute(name: str) -> str:
    """A name that is no path here, such as a hub id, stays as it is."""
    path = Path(name).expanduser()
    return os.path.normpath(path.absolute()) if path.exists() else name


def _identity(dumped: dict[str, Any]) -> dict[str, Any]:
    """Of the baseline, only what runs counts, and not its file's name."""
    settings = {name: value for name, value in dumped.items() if name not in _ADJUSTABLE}
    deployed = settings.pop("deployed", None) or {}
    return settings | ({"the baseline's image": deployed["image"]} if deployed.get("image") else {})


def merged(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    pins = parse_pins(settings.get("set") or {}) | parse_pins(overrides.get("set") or {})
    return settings | overrides | {"set": pins}


def anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Paths in a file count from that file's folder."""
    settings = field_names(settings)
    for name in ("workload", "space", "model", "tokenizer", "gpu_type", "chart"):
        value = settings.get(name)
        if isinstance(value, str) and value and _lower(value) not in list(PRESETS) and (folder / value).exists():
            settings[name] = str((folder / value).resolve())
    file, part = file_of(settings["baseline"], folder) if isinstance(settings.get("baseline"), str) else (None, "")
    if file:
        settings["baseline"] = f"{file}#{part}" if part else str(file)
    for name in filter(settings.get, _LISTS_OF_MODELS):
        names = map(str, settings[name] if isinstance(settings[name], list) else [settings[name]])
        settings[name] = [str((folder / n).resolve()) if n and (folder / n).exists() else n for n in names]
    return settings
