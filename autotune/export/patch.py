"""The user's own file, changed no further than it takes to deploy the winner."""

import os
import re
from dataclasses import replace
from difflib import SequenceMatcher, unified_diff
from pathlib import Path

from autotune.engines import engine_of
from autotune.engines.base import Setting
from autotune.errors import InputError
from autotune.export.draft import Draft, as_read
from autotune.export.quoting import comments
from autotune.export.recipe import Recipe
from autotune.records import Knobs
from autotune.sizing.cards import cpu_card
from autotune.sizing.model import read_model
from autotune.spec.deployed.arguments import Arguments
from autotune.spec.deployed.find import tidied
from autotune.spec.deployed.read import file_of, naming
from autotune.spec.deployed.record import SHARED_MEMORY_GIB
from autotune.spec.files import read_text


def patch(recipe: Recipe, given: str | None = None) -> str:
    """A study keeps no copy of the file, which may hold secrets. It is read again, from `given` if it has moved."""
    if (stored := recipe.deployed) is None:
        raise InputError("The study had no --baseline, so there is no file to patch. Choose another --format.")
    given = given or stored.given
    file, part = file_of(given or "")
    if file is None:
        problem = f"The baseline's file {given:.200} is not there" if given else "The baseline was given as text"
        raise InputError(f"{problem}. Name the file to patch with --baseline FILE.")
    before = Draft(
        tidied(read_text(file, "deployment")), file.parent, part or stored.part, os.environ | stored.inherited
    )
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
    command = recipe.baseline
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
    old = file.read_bytes().decode(errors="surrogateescape")
    new = _as_saved(old, _lines(before.source), _lines(source))
    root = next((folder for folder in file.resolve().parents if (folder / ".git").exists()), None)
    root = root or (Path.cwd() if file.resolve().is_relative_to(Path.cwd()) else file.resolve().parent)
    name = file.resolve().relative_to(root).as_posix()
    head.append(f"Apply it with git apply, in the folder that holds {name}.")
    lines = unified_diff(_lines(old), _lines(new), f"a/{name}\t", f"b/{name}\t")
    return comments(head) + "".join(
        line if line[-1] == "\n" else f"{line}\n\\ No newline at end of file\n" for line in lines
    )


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _as_saved(saved: str, old: list[str], new: list[str]) -> str:
    """The new lines with the file's own line endings, and every other line as it was."""
    mark = "\ufeff" * saved.startswith("\ufeff")
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", saved[len(mark) :])
    ending = [*re.findall(r"\r\n?|\n", lines[0]), "\n"][0]
    parts = (
        lines[start:end] if kind == "equal" else [line.replace("\n", ending) for line in new[new_start:new_end]]
        for kind, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes()
    )
    return mark + "".join(line for part in parts for line in part)
