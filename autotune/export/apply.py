"""The user's own file, changed no further than it takes to deploy the winner."""

import os
from dataclasses import dataclass
from pathlib import Path

from autotune.engines.base import Setting
from autotune.errors import InputError
from autotune.export.edited import Edited
from autotune.export.recipe import Recipe
from autotune.export.rewrite import (
    GPUS,
    IMAGE,
    MODEL,
    REPLICAS,
    SHARED_MEMORY,
    Key,
    Rewrite,
    as_read,
    is_among,
    state_of,
)
from autotune.records import Value
from autotune.sizing.cards import cpu_card
from autotune.sizing.model import read_model
from autotune.spec.deployed.arguments import Arguments
from autotune.spec.deployed.find import tidied
from autotune.spec.deployed.read import file_of, naming
from autotune.spec.deployed.record import SHARED_MEMORY_GIB, Deployed
from autotune.spec.deployed.site import DEVICE_VARIABLES, Ambient, FileReading
from autotune.spec.files import read_text

_MOST_ENGINES = 64


def with_winner(recipe: Recipe, given: str | None = None, chart: str | None = None) -> Edited:
    """A study keeps no copy of the file, which may hold secrets. It is read again, from `given` if it has moved."""
    if (stored := recipe.deployed) is None:
        raise InputError("The study had no --baseline, so there is no file to change. Use `autotune export`.")
    file, part = file_of(given := given or stored.given or "")
    if file is None:
        problem = f"The baseline's file {given:.200} is not there" if given else "The baseline was given as text"
        raise InputError(f"{problem}. Name the file to change with --baseline FILE.")
    ambient = Ambient(os.environ | stored.inherited)
    reading = FileReading(_text(file), ambient, file, is_inside=recipe.was_inside, chart=chart or stored.chart)
    draft = Rewrite(reading, part or stored.part)
    with naming(file):
        if len({draft.deployed.engine, stored.engine, recipe.engine.name}) > 1:
            raise InputError(
                f"It starts {draft.deployed.engine}, and this trial is of {recipe.engine.name}, which needs another "
                "command, image and probes. Use `autotune export`, or choose another --trial."
            )
        if len(draft.sites) > _MOST_ENGINES:
            raise InputError(f"It starts over {_MOST_ENGINES} engines. Name one after the file's name, as in FILE#1.")
        plans = [_Plan.of(recipe, stored, draft.of_engine(number)) for number in range(len(draft.sites))]
        changes, refusals = list(map(str, plans[0].draft.changes(plans[0].goal))), []
        for layer in *reading.layers, None:
            source = before = _text(layer or file)
            try:
                for number, plan in enumerate(plans):
                    source = Rewrite(reading.again(source, layer), draft.part, number).toward(plan.goal).reading.source
            except InputError as refusal:
                refusals.append(refusal)
                continue
            return Edited(layer or file, before, source, changes, plans[0].notes)
        raise InputError(f"{refusals[-1]} Nothing was changed. Make these changes by hand: {'; '.join(changes)}.")


def _text(file: Path) -> str:
    return tidied(read_text(file, "deployment"))


@dataclass(frozen=True)
class _Plan:
    """What one engine of the file shall become, and what is left for the user to do."""

    recipe: Recipe
    draft: Rewrite
    goal: dict[Key, list[Value]]
    notes: list[str]

    @classmethod
    def of(cls, recipe: Recipe, stored: Deployed, draft: Rewrite) -> "_Plan":
        kept = [key for key in (*state_of(draft.deployed), GPUS, REPLICAS) if key[0] != "flag"]
        plan = cls(recipe, draft, {key: [draft.state[key]] for key in kept}, [])
        plan._want_command(stored)
        plan._want_image()
        plan._check_unchanged(stored)
        if draft.changes(plan.goal) or recipe.deployment.fleet:
            plan._want_gpus()
        return plan

    @property
    def _setting(self) -> Setting:
        return Setting(read_model({}), cpu_card(1, 1), self.recipe.installed.version)

    def _want_command(self, stored: Deployed) -> None:
        """Trials pin the model's commit. The file keeps its own revision, unless another checkpoint won."""
        recipe, state, engine, deployment = self.recipe, self.draft.state, self.recipe.engine, self.recipe.deployment
        flags, model = recipe.measured_flags, Arguments.of(self.draft.site).model
        if deployment.checkpoint == recipe.result.model:
            flags["revision"] = state.get(("flag", "revision"))
        else:  # Its clients go on using the name that they know.
            served = engine.served_name_flag
            flags[served] = state.get(("flag", served), model.value if model else None)
            self.goal[MODEL] = [deployment.checkpoint]
            if recipe.is_local and stored.container:
                self.notes.append(f"To do: mount {deployment.checkpoint} into the container, at the same path.")
        # A flag that the file cannot do without may name its default instead.
        switches = {name: value for name, value in engine.defaults(self._setting).items() if isinstance(value, bool)}
        defaults = as_read(engine, switches | deployment.knobs).items()
        self.goal.update({key: [None, value] for key, value in defaults if value is not False or engine.negates})
        self.goal.update({key: [value] for key, value in as_read(engine, flags).items()})
        # The rest of a launch's variables are the file's own, or keep a trial to this machine.
        changed = deployment.environment.items() - recipe.installed.environment.items()
        self.goal.update({("variable", name): [value] for name, value in sorted(changed)})

    def _want_image(self) -> None:
        measured, today = self.recipe.installed.image, self.draft.deployed.image
        image = None
        if measured and today not in (measured.name, measured.pinned):
            image = measured.name if measured.pinned == measured.id else measured.pinned
        if (image := self.recipe.asked_image or image) and today:
            self.goal[IMAGE] = [image]
        elif image:
            self.notes.append(f"To do: this file names no image. Give its engine the build that {image} has.")

    def _check_unchanged(self, stored: Deployed) -> None:
        """Or the change would undo, without a word, what was changed since."""
        then, now, deployment = state_of(stored), state_of(self.draft.deployed), self.recipe.deployment
        measured = self.recipe.installed.image
        winners: dict[Key, list[Value]] = {key: self.goal.get(key, [None]) for key in then | now if key[0] == "flag"}
        winners |= {("variable", name): [value] for name, value in deployment.environment.items()}
        winners[IMAGE] = [
            self.recipe.asked_image or then[IMAGE],
            *([measured.name, measured.pinned] if measured else []),
        ]
        winners[MODEL] = [deployment.checkpoint]
        shedding = as_read(self.recipe.engine, self.recipe.engine.queue_limit(self.recipe.installed.version, 1, 1))
        winners |= {key: [now.get(key)] for key in shedding}  # An earlier --shed-load may have set it.
        folders = [Path(str(state[MODEL])) for state in (then, now)]
        if all(map(Path.is_absolute, folders)) and folders[0].name == folders[1].name and not folders[0].exists():
            then[MODEL] = now[MODEL]  # It has moved with the file.
        changed = [key for key in then | now if not is_among(now.get(key), then.get(key), *winners.get(key, []))]
        if changed:
            names = ", ".join(name or f"the {what}" for what, name in changed)
            raise InputError(
                f"It differs from the study's baseline in {names}. "
                "Tune this file with `autotune run --baseline FILE`, or give the one that was tuned with --baseline."
            )

    def _want_gpus(self) -> None:
        """A deployment that is larger than the study keeps its number of GPUs, unless a demand sets the replicas."""
        deployment, deployed, site = self.recipe.deployment, self.draft.deployed, self.draft.site
        size, replicas, engine = deployment.gpus_per_replica, deployment.replicas, self.recipe.engine
        used = engine.shape(engine.understand(deployed.parsed).knobs, self._setting).gpus
        self._want_shared_memory(has_more_processes=size > used)
        if not size:
            return
        held = (deployed.gpus or used) * (1 if site.replicas is None else site.replicas)
        is_resized = (deployed.gpus or used) < size or used != size
        is_unclear = any(site.environment[name].unknown for name in DEVICE_VARIABLES if name in site.environment)
        if is_resized and (len(self.draft.sites) > 1 or is_unclear):
            raise InputError(
                f"It gives its engines their GPUs one by one, and the winner is {replicas} of {size} GPUs each. "
                "`autotune export` writes those anew."
            )
        if site.all_gpus and (is_resized or callable(site.set_replicas)):
            self.goal[GPUS] = [str(size)]
            if site.all_gpus[0].names and site.all_gpus[0].count < size:
                self.notes.append(f"It now names {size} GPUs. Check that nothing else on the machine uses them.")
        if len(self.draft.sites) > 1 or isinstance(site.set_replicas, str):
            if replicas != len(self.draft.sites) * (site.replicas or 1):
                why = site.set_replicas if len(self.draft.sites) == 1 else "this file starts them one by one"
                self.notes.append(
                    f"To do: the result is for {replicas} replicas, each on GPUs of its own, but {why}. "
                    "Start that many behind a load balancer, as `autotune export` does."
                )
            return
        self.goal[REPLICAS] = [count := replicas if deployment.fleet else max(replicas, held // size)]
        if count * size != held or count != replicas:
            study = self.recipe.result.manifest.gpus
            self.notes.append(
                f"Your deployment used {held} GPUs and now uses {count * size}. The figures are for {study}."
            )

    def _want_shared_memory(self, has_more_processes: bool) -> None:
        """As much as the trials had, where the winner needs more than the baseline did."""
        container, gib = self.draft.deployed.container, self.recipe.shared_memory_gib
        if container is None or container.ipc_host or (container.shm_bytes or 0) >= gib << 30:
            return
        if self.recipe.engine.shm_gib(self.recipe.flags) or (has_more_processes and not container.shm_bytes):
            self.goal[SHARED_MEMORY] = [gib]
            if gib > SHARED_MEMORY_GIB and "the limit of memory" in container.left_out:
                self.notes.append(f"To do: /dev/shm counts against the pod's memory limit. Allow {gib} GiB for it.")
