"""Holds a candidate's embeddings or relevance scores against the baseline's."""

import base64
import itertools
import json
from collections.abc import Iterator

import numpy as np

from autotune.measure.client.endpoint import Endpoint
from autotune.measure.client.prober import LaunchError, request_failure
from autotune.measure.client.session import sessions
from autotune.measure.quality.examinee import SALT
from autotune.measure.requests.workload import Workload
from autotune.records import Quality, Reference
from autotune.web import call

_TEXTS = 32
_DIMENSIONS = 256  # So many tell as much as all, and the study stores them.


def make_reference(endpoint: Endpoint, workload: Workload) -> Reference:
    return Reference([], [], None, None, vectors=np.round(_outputs(endpoint, workload), 5).tolist())


def check(endpoint: Endpoint, workload: Workload, reference: Reference, tolerance: float) -> Quality:
    distance = moved_share(np.array(reference.vectors), _outputs(endpoint, workload))
    return Quality("vectors" if workload.task == "embed" else "scores", distance, distance <= tolerance)


def moved_share(old: np.ndarray, new: np.ndarray) -> float:
    """How far they moved, as a share of the variance between texts. A cosine means something else in each model."""
    if old.shape != new.shape or not np.isfinite(new).all():
        return 1.0
    spread = np.square(old - old.mean(axis=0)).sum() or np.square(old).sum() or 1
    return float(np.square(new - old).sum() / spread)


def _outputs(endpoint: Endpoint, workload: Workload) -> np.ndarray:
    """A row for each of the workload's first texts: a unit vector, or a score as a logit."""
    rows = np.array(list(itertools.islice(_answers(endpoint, workload), _TEXTS)), dtype=float)
    if workload.task == "embed":
        return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))[:, :_DIMENSIONS]
    chances = np.clip(rows, 1e-6, 1 - 1e-6)
    return np.log(chances / (1 - chances)) if ((rows >= 0) & (rows <= 1)).all() else rows


def _answers(endpoint: Endpoint, workload: Workload) -> Iterator[list[float]]:
    for session in sessions(workload, SALT):
        path, body = endpoint.request(session.request()[0])
        status, text = call(endpoint.url + path, endpoint.api_key, body, timeout_s=300)
        try:
            answer = json.loads(text)
            entries = answer if isinstance(answer, list) else answer.get("data") or answer["results"]
            for entry in sorted(entries, key=lambda entry: entry["index"]):
                vector = entry.get("embedding") or [entry.get("relevance_score", entry.get("score"))]
                yield np.frombuffer(base64.b64decode(vector), "<f4").tolist() if isinstance(vector, str) else vector
        except (ValueError, LookupError, TypeError, AttributeError):
            raise LaunchError(request_failure(f"HTTP {status}: {text:.300}")) from None
