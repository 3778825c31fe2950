"""The user's own file, changed no further than it takes to deploy the winner."""

import codecs
import os
import re
from dataclasses import replace
from difflib import unified_diff
from pathlib import Path

from autotune.engines import engine_of
from autotune.engines.base import Setting
from autotune.errors import InputError
from autotune.export import diff
from autotune.export.draft import Draft, as_read
from autotune.export.quoting import comments
from autotune.export.recipe import Recipe
from autotune.records import Knobs
from autotune.secrets import is_secret, is_secret_flag, redact
from autotune.sizing.cards import cpu_card
from autotune.sizing.model import read_model
from autotune.spec.command import parse_command
from autotune.spec.deployed.arguments import Arguments
from autotune.spec.deployed.find import tidied
from autotune.spec.deployed.read import file_of, naming
from autotune.spec.deployed.record import SHARED_MEMORY_GIB, Deployed
from autotune.spec.files import encoding_of, read_text


def patch(recipe: Recipe, given: str | None = None) -> str:
    """A study keeps no copy of the file, which may hold secrets. It is read again, from `given` if it has moved."""
    spec = recipe.result.manifest.spec
    if not spec.get("baseline"):
        raise InputError("The study had no --baseline, so there is no file to patch. Choose another --format.")
    stored = Deployed.model_validate(spec["deployed"]) if "deployed" in spec else None
    given = given or (stored.given if stored else None)
    file, part = file_of(given or "")
    if file is None:
        problem = f"The baseline's file {given:.200} is not there" if given else "The baseline was given as text"
        raise InputError(f"{problem}. Name the file to patch with --baseline FILE.")
    source, environment = tidied(read_text(file, "deployment")), dict(os.environ)
    before = Draft(source, file.parent, part or (stored.part if stored else ""), environment)
    before = replace(before, environment=environment | (stored.inherited if stored else {}))
    with naming(file):
        notes = list[str]()
        after = before
        for number in range(len(before.sites)):
            _check_unchanged(recipe, replace(before, number=number))
            after = _changed(recipe, replace(after, number=number), notes)
        if (container := before.deployed.container) and not (container.shm_bytes or container.ipc_host):
            notes.append(
                f"To do: the trials had up to {SHARED_MEMORY_GIB} GiB of shared memory, and this file leaves /dev/shm "
                "at its default, with which an engine may not start. Set its size, or mount an emptyDir there."
            )
        if after.source != before.source or recipe.deployment.fleet:
            after = _placed(recipe, before, after, notes)
        return _written(recipe, file, before, after.source, list(dict.fromkeys(notes)))


def _wanted_flags(recipe: Recipe, draft: Draft) -> Knobs:
    """Trials pin the model's commit. The file keeps its own revision, unless another checkpoint won."""
    flags, served = recipe.flags, recipe.engine.served_name_flag
    if recipe.deployment.checkpoint == recipe.result.model:
        return flags | {"revision": draft.flags.get("revision")}
    if served not in draft.flags and (model := Arguments.of(draft.site).model):
        flags[served] = model.value  # The name by which clients know it today.
    return flags


def _check_unchanged(recipe: Recipe, draft: Draft) -> None:
    """Or the patch would undo, without a word, what was changed since."""
    command = parse_command(recipe.result.manifest.spec["baseline"])
    engine = engine_of(command)
    if recipe.engine is not engine:
        raise InputError(
            f"It starts {engine.name}, and this trial is of {recipe.engine.name}, which needs another command, image "
            f"and probes. Choose another --format, or a --trial of {engine.name}."
        )
    own = engine.understand(command)
    measured = as_read(engine, own.knobs | {"revision": own.revision})
    is_patched = draft.flags == as_read(engine, _wanted_flags(recipe, draft))
    changed = [name for name in measured | draft.flags if measured.get(name) != draft.flags.get(name)]
    is_same_model = Path(draft.deployed.model or "").name == Path(own.model or "").name
    changed += ["the engine"] * (draft.engine is not engine) + ["the model"] * (not is_same_model)
    if changed and not (is_patched and (is_same_model or draft.deployed.model == recipe.deployment.checkpoint)):
        raise InputError(
            f"It differs from the study's baseline in {', '.join(changed)}. "
            "Give the file as it was with --baseline, or tune it again."
        )


def _changed(recipe: Recipe, draft: Draft, notes: list[str]) -> Draft:
    deployment, installed, flags = recipe.deployment, recipe.installed, _wanted_flags(recipe, draft)
    if deployment.checkpoint not in (recipe.result.model, draft.deployed.model):
        draft = draft.with_model(deployment.checkpoint)
        if recipe.is_local and draft.site.container:
            notes.append(f"To do: mount {deployment.checkpoint} into the container, at the same path.")
    for name in [name for name in draft.flags if name not in flags]:
        draft = draft.with_flag(name, None)
    for name, value in flags.items():
        draft = draft.with_flag(name, value)
    # The rest of a launch's variables are the file's own, or keep a trial to this machine.
    for name, text in deployment.environment.items():
        draft = draft.with_variable(name, text) if installed.environment.get(name) != text else draft
    measured = installed.image
    image = measured and (measured.name if measured.pinned == measured.id else measured.pinned)
    if measured and draft.deployed.image in (measured.name, measured.pinned):
        image = None
    if (image := recipe.asked_image or image) and draft.deployed.image:
        draft = draft.with_image(image)
    elif image:
        notes.append(f"To do: this file names no image. Give its engine the build that {image} has.")
    return draft


def _placed(recipe: Recipe, before: Draft, draft: Draft, notes: list[str]) -> Draft:
    """With the winner's GPUs and replicas. A deployment that is larger than the study keeps its number of GPUs.

    A demand sets the number of replicas, whatever the file had.
    """
    result, site, engine = recipe.result, before.site, recipe.engine
    size, replicas = recipe.deployment.gpus_per_replica, recipe.deployment.replicas
    if not size:
        return draft
    knobs = engine.understand(before.deployed.parsed).knobs
    used_today = engine.shape(knobs, Setting(read_model({}), cpu_card(1, 1), recipe.installed.version)).gpus
    size_today = before.deployed.gpus or used_today
    is_resized = size_today < size or used_today != size
    if len(draft.sites) > 1:
        if is_resized:
            raise InputError(
                f"It starts {len(draft.sites)} engines one by one, and the winner is {replicas} of {size} GPUs each. "
                "--format shell or compose writes those anew."
            )
        if recipe.deployment.fleet and len(draft.sites) != replicas:
            notes.append(f"To do: this file starts {len(draft.sites)} engines, and the demand takes {replicas}.")
        return draft
    if site.set_replicas is None:
        if replicas > 1:
            notes.append(f"To do: this file starts 1 replica of {replicas}. Start the others on GPUs of their own.")
        return draft.with_gpus(size) if is_resized else draft
    held = size_today * (1 if site.replicas is None else site.replicas)
    count = replicas if recipe.deployment.fleet else max(replicas, held // size)
    if count * size != held or count != replicas:
        notes.append(f"The file took {held} GPUs and now takes {count * size}. The study had {result.manifest.gpus}.")
    return draft.with_gpus(size).with_replicas(count)


def _written(recipe: Recipe, file: Path, before: Draft, source: str, notes: list[str]) -> str:
    head = [note for note in recipe.notes(one_machine=False) if note not in recipe.secret_notes()] + notes
    if source == before.source:
        return comments([*head, f"{file.name} needs no change."])
    data = file.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        raise InputError("It is compressed. Unpack it, and name it with --baseline.")
    # Each of these keeps a byte order mark as a character.
    encoding = encoding_of(data).removesuffix("-sig")
    encoding += ("-be" if data.startswith(codecs.BOM_UTF16_BE) else "-le") * (encoding == "utf-16")
    old = data.decode(encoding)
    new = _as_saved(old, diff.lines_of(before.source), diff.lines_of(source))
    root = next((folder for folder in file.resolve().parents if (folder / ".git").exists()), None)
    root = root or (Path.cwd() if file.resolve().is_relative_to(Path.cwd()) else file.resolve().parent)
    name, lines = file.resolve().relative_to(root).as_posix(), diff.lines_of(old)
    head.append(f"Apply it with git apply, in the folder that holds {name}.")
    masked = _masked(before, lines)
    shown = diff.unified(name, lines, diff.lines_of(new), lambda number: masked[number] != lines[number])
    if shown and encoding == "utf-8":
        return comments(head) + shown
    why = "quote a secret" if encoding == "utf-8" else f"be in {encoding}"
    head.append(f"A text patch would {why}, so this one is binary. It makes these changes:")
    changes = list(unified_diff(masked, _masked(before, diff.lines_of(new)), n=0))[2:]
    changes = [f"  {line.rstrip()}" for line in changes if not line.startswith("@@")]
    return comments(head + changes) + diff.binary(name, data, new.encode(encoding, "replace"))


def _as_saved(saved: str, old: list[str], new: list[str]) -> str:
    """The new lines with the file's own line endings, and every other line as it was."""
    mark = "\ufeff" * saved.startswith("\ufeff")
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", saved[len(mark) :])
    ending = [*re.findall(r"\r\n?|\n", lines[0]), "\n"][0]
    parts = (
        lines[start:end] if kind == "equal" else [line.replace("\n", ending) for line in new[new_start:new_end]]
        for kind, start, end, new_start, new_end in diff.opcodes(old, new)
    )
    return mark + "".join(line for part in parts for line in part)


def _masked(draft: Draft, lines: list[str]) -> list[str]:
    """Without the engine's private values, nor what looks like a secret of any other part of the file."""
    values = [value for name, value in draft.deployed.private.items() if value and name != "PATH"]
    values += [
        word.value for flag in Arguments.of(draft.site).flags if is_secret_flag(flag.name) for word in flag.values
    ]
    values = [value for value in values if value and not value.startswith("$")]
    private = "|".join(rf"(?<![\w-]){re.escape(value)}(?![\w-])" for value in sorted(values, key=len, reverse=True))
    masked = []
    for previous, line in zip(["", *lines], lines, strict=False):
        # The next line's value belongs to a name, as in a list of variables or of arguments.
        names = re.findall(r"""(?:\bname["']?:\s*|--)["']?([\w-]+)""", previous + line)
        line = re.sub(r"""(\bvalue["']?:\s*)[^\r\n,}]+""", r"\1***", line) if any(map(is_secret, names)) else line
        setting = re.match(r"""[\s-]*["']?(\w+)["']?:[ \t]+(?=[^\s$])""", line)
        line = f"{setting[0]}***\n" if setting and is_secret(setting[1]) else line
        masked.append(redact(re.sub(private, "***", line) if private else line, {}))
    return masked
