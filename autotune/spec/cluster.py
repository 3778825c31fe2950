"""The settings that say where on Kubernetes a study runs. None is stored, since none alters what a trial measures."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, Field

if TYPE_CHECKING:
    from autotune.kube.api import Api

LIVE = "k8s:"


class ClusterSpec(BaseModel):
    kube: Annotated[bool, Field(exclude=True)] = False
    namespace: Annotated[str | None, Field(exclude=True)] = None
    kube_context: Annotated[str | None, Field(exclude=True)] = None
    kubeconfig: Annotated[Path | None, Field(exclude=True)] = None
    deadline: Annotated[str | None, Field(exclude=True)] = None
    # The Helm chart for which the baseline has values. `deployed` keeps it.
    chart: Annotated[str | None, Field(exclude=True)] = None

    def connect(self) -> "Api":
        from autotune.kube.api import Api

        return Api(self.namespace, self.kube_context, self.kubeconfig)


def baseline_source(given: str, settings: dict[str, Any]) -> str:
    """The manifest of the live object that `given` names, or else `given` itself."""
    if not given.strip().lower().startswith(LIVE):
        return given
    from autotune.kube.live import fetch

    return fetch(given, ClusterSpec.model_validate(settings).connect())
