"""Deployments that are recognised, and that autotune cannot tune as they are."""

from autotune.errors import InputError
from autotune.kube.formats.kserve import unsupported_layout
from autotune.spec.deployed.nodes import YamlNode


def refuse_known(roots: list[YamlNode], part: str) -> None:
    """Unless `part` names another of the file's objects."""
    objects = [each for root in roots for each in (root["items"] if root["items"].is_list else [root])]
    for each in [each for each in objects if part and each["metadata"]["name"].value == part] or objects:
        if reason := _reason(each):
            raise InputError(reason)


def _reason(root: YamlNode) -> str | None:
    kind, spec = root["kind"].value, root["spec"]
    what = f"The {kind} {root['metadata']['name'].value}"
    if kind == "RayService" or any(each["import_path"] for each in root["applications"]) or root["llm_configs"]:
        return (
            "It is for Ray Serve, whose front end is not `vllm serve`. To tune its engine, give its engine_kwargs as "
            "flags, as in --baseline 'vllm serve MODEL --max-num-seqs 64', and copy the winner's back."
        )
    if kind == "LeaderWorkerSet" and spec["leaderWorkerTemplate"]["size"].value not in ("", "1"):
        return unsupported_layout(what, is_split=False)
    if kind == "InferenceService" and spec["predictor"]["workerSpec"]:
        return unsupported_layout(what, is_split=False)
    if spec["template"]["metadata"]["labels"]["llm-d.ai/role"].value == "prefill" and spec["replicas"].value != "0":
        return unsupported_layout("This deployment of llm-d", is_split=True)
    if root["modelArtifacts"] and root["prefill"] and root["prefill"]["create"].value != "false":
        return unsupported_layout("This set of Helm values for llm-d", is_split=True)
    for model in root["servingEngineSpec"]["modelSpec"]:
        is_split = model["lmcacheConfig"]["enablePD"].is_true
        if model["enabled"].value != "false" and (is_split or model["raySpec"]["enabled"].is_true):
            return unsupported_layout(f"The model {model['name'].value} of these Helm values", is_split)
    if root["run"].value and not kind and any(root[key] for key in ("resources", "setup", "envs", "service")):
        return "It is a SkyPilot task. To tune its engine, save the script under `run:`, and give that as --baseline."
    return None
