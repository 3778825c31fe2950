"""An engine that quietly does something else must not win as what it was asked to be."""

from autotune.measure.client.prober import LaunchError
from autotune.records import Cause, Config, Finding, Knobs, Startup, Trial
from autotune.search.domain import Domain
from autotune.sizing.memory import cache_tokens


def own_choices(config: Config, startup: Startup) -> Knobs:
    """The knobs to which the engine gave another value than it was asked for."""
    return {name: value for name, value in startup.actual.items() if config.knobs.get(name) not in (None, value)}


def check_label(trial: Trial, startup: Startup, domain: Domain, context: int | None) -> None:
    if (changed := own_choices(trial.config, startup)) and trial.role == "candidate":
        cause = "backend_fallback" if "backend" in changed else "setting_changed"
        evidence = f"The engine ignored what it was asked for, and ran with {listed(changed)} instead."
        raise LaunchError(Finding(cause, evidence, "Its log says why. Leave that value out of the search."))

    shape, model = domain.candidate(trial.config).fit.shape, domain.setting_of(trial.config).model
    logged_gib = domain.logged_kv_cache_gib(trial.config, startup)
    held = startup.kv_cache_tokens or (cache_tokens(model, shape, logged_gib) if logged_gib and model.known else None)
    # A cache for sliding windows holds a full context in fewer tokens than it has.
    plain = all(group.window is None for group in model.attention) and not model.state
    served = min(filter(None, (startup.context, plain and held)), default=None)
    if served and context and served < context:
        evidence = f"It serves {served:,} tokens of context, and {context:,} are required."
        raise LaunchError(Finding(Cause.CONTEXT_TRUNCATED, evidence, "Give it more KV cache, or lower --context."))


def listed(knobs: Knobs) -> str:
    return ", ".join(f"{name}={value}" for name, value in knobs.items())
