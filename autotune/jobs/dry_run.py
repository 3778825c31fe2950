"""`--dry-run`: what a study understood, what it would try and about how long it would take. It changes nothing."""

import math

from msgspec import Struct

from autotune.bench.ray.cluster import Cluster
from autotune.jobs.candidates import Candidates, expected_goal
from autotune.jobs.plan import hardware
from autotune.jobs.planned import PlannedLaunch
from autotune.jobs.premises import Premises
from autotune.jobs.refusals import refuse_as_run_would
from autotune.jobs.understood import Understood
from autotune.records import Value
from autotune.search.domain import Domain
from autotune.spec.nightly import NightlySpec
from autotune.spec.study import StudySpec
from autotune.store.folder import Folder
from autotune.study.prepare.images import wanted_images
from autotune.study.prepare.prepared import Begun, prepare
from autotune.study.prepare.request import Request

# vLLM took 62 to 200 s to start an 8B model on an H200, and about a minute of probes followed each start.
_START_S, _PROBES_S = 110, 60
_READ_GIB_PER_S = 1
_RELAUNCHES = 2


class DryRun(Struct):
    study: str
    resumes: bool
    model: str
    gpu: str
    gpus: int
    # Each engine's release.
    engines: dict[str, str]
    workload: str
    context: int | None
    objective: str
    # None if the study would derive them from the baseline, or has none.
    limits: str | None
    baseline: Understood | None
    # The first trials, with the baseline's at their head. The later ones depend on their results.
    trials: list[PlannedLaunch]
    space: dict[str, dict[str, list[Value]]]
    budget_s: float
    # The time that these trials and the relaunches should take, without downloads.
    expected_s: float
    notes: list[str]


def dry_run(spec: StudySpec) -> DryRun:
    spec = spec.with_absolute_paths()
    request = Request.of(spec)
    is_here = not (spec.ray_address or wanted_images(request, {})[0])
    domain, gpus, workload, context, notes = _as_checked(request) if is_here else _as_planned(request)
    candidates = Candidates(domain, expected_goal(spec, domain), spec.seed)
    engine, space = next(iter(domain.spaces.items()))
    baseline = next(map(domain.candidate, domain.first_configs(engine)), candidates.default)
    trials = list(map(candidates.entry, dict.fromkeys([baseline, *candidates.first])))[: spec.trials]
    return DryRun(
        study=str(spec.folder),
        resumes=Folder(spec.folder).exists,
        model=spec.model,
        gpu=space.setting.card.name,
        gpus=gpus,
        engines={name: each.setting.version for name, each in domain.spaces.items()},
        workload=f"{workload}; {spec.pattern} arrivals",
        context=context,
        objective=spec.objective,
        limits=spec.slo,
        baseline=Understood.of(spec.deployed) if spec.deployed else None,
        trials=trials,
        space={name: each.searched for name, each in domain.spaces.items()},
        budget_s=spec.budget_s,
        expected_s=_expected_s(trials, spec.trials or len(trials)),
        notes=notes,
    )


def first_nights(night: NightlySpec) -> dict[str, StudySpec]:
    """Each job as on its first night, with the least budget that it is sure to get."""
    share_s, jobs = night.budget_s / len(night.jobs), dict[str, StudySpec]()
    for name, job in night.jobs.items():
        budget_s = min(share_s, job.budget_s) if "budget" in job.model_fields_set else share_s
        jobs[name] = job.model_copy(update={"dir": night.dir, "budget": f"{max(budget_s, 1):.0f}s"})
    return jobs


def _as_checked(request: Request) -> tuple[Domain, int, str, int | None, list[str]]:
    """The domain, GPUs, workload, context and notes, after every check that a study makes. Ray does not start."""
    with Cluster(None) as cluster:
        prepared = prepare(request, cluster, Begun())
    manifest = prepared.manifest
    notes = [*(note.text for note in manifest.notes), *manifest.dropped_engines.values()]
    return prepared.setup.domain, manifest.gpus, manifest.workload, manifest.context, notes


def _as_planned(request: Request) -> tuple[Domain, int, str, int | None, list[str]]:
    cards, gpus = hardware(request)
    premises = Premises.of(request, None)
    domain = premises.domain(next(iter(cards.values())), gpus)
    notes = [*premises.notes, *refuse_as_run_would(request, domain, "real_text" in premises.facts, False)]
    notes.append("A dry run pulls no image and joins no cluster, so the engine and the free GPUs were not checked.")
    return domain, gpus, str(premises.workload), premises.context, notes


def _expected_s(trials: list[PlannedLaunch], count: int) -> float:
    """Trials run side by side as far as the GPUs allow, and relaunches one after the other."""
    turns = math.ceil(count * sum(1 / each.replicas for each in trials) / len(trials))
    weights_gib = trials[0].weights_gib * trials[0].gpus_per_replica
    return (turns + _RELAUNCHES * (count > 1)) * (_START_S + weights_gib / _READ_GIB_PER_S + _PROBES_S)
