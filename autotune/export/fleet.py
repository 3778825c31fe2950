"""What the head of an export says of the demand that set its number of replicas."""

from autotune.store.result import Deployment


def demand_notes(deployment: Deployment, machines: list[int]) -> list[str]:
    """`machines` has the replicas on each, for a format that starts those of one."""
    if not (fleet := deployment.fleet):
        return []
    notes = [
        f"The number of replicas is scaled to a demand of {fleet.demand:g} requests/s. "
        f"Spread it evenly, with at most {fleet.max_load_per_replica:.3g} requests/s for each replica."
    ]
    if len(machines) > 1:
        last = f" The last needs only {machines[-1]}." if machines[-1] < machines[0] else ""
        notes.append(
            f"This starts {machines[0]} of the {fleet.replicas}, as on the machine of the study. "
            f"Run it on {len(machines)} machines, and spread requests over them.{last}"
        )
    return notes
