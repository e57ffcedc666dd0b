"""The Helm chart, values that set each of its options, and the pods that Argo makes from its templates."""

import json
import re
from pathlib import Path

import yaml

CHART = Path(__file__).parents[2] / "charts/splatlabel"
SPOT_TOLERATION = {"key": "spot", "operator": "Equal", "value": "true", "effect": "NoSchedule"}
TEAM_PEER = {"namespaceSelector": {"matchLabels": {"team": "training"}}}
ALL_VALUES = {
    "name": "labels",
    "image": {"repository": "registry.example:5000/a", "tag": "7", "pullPolicy": "Always", "pullSecrets": ["pull"]},
    "s3": {"secretName": "keys", "endpoint": "http://minio.storage:9000", "region": "eu-west-1"},
    "limits": {"gpus": 16, "batches": 48},
    "retries": {"maxMemoryGb": 40, "gpuNodeCount": 6},
    "argo": {"initlessPods": True},
    "gpu": {"nodeSelector": {"pool": "h100"}, "tolerations": [SPOT_TOLERATION], "runtimeClassName": "nvidia"},
    "cpu": {"nodeSelector": {"pool": "cpu"}, "tolerations": [SPOT_TOLERATION]},
    "stages": {"fit": {"image": "other/fit:1", "cpus": 8, "memoryGb": 20, "scratchGb": 9, "deadlineSeconds": 1200000}},
    "weights": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
    "sharedFolders": [{"claimName": "scans", "path": "/data"}],
    "serve": {"out": "s3://bucket/a: b", "cacheGb": 50, "memoryGb": 8, "intervalSeconds": 5, "allowFrom": [TEAM_PEER]},
    "serviceAccount": {"annotations": {"role": "labelling"}},
    "submitters": [{"kind": "Group", "name": "labelling"}],
}


def build_pod_spec(workflow_spec, template, parameters, batch, *, is_initless=False):
    """Return the spec of the first pod of `template`. The containers that Argo adds exit immediately."""
    values = {f"workflow.parameters.{name}": value for name, value in parameters.items()}
    values["inputs.parameters.segments"] = batch
    container_json = re.sub(
        r"\{\{([\w.]+)\}\}", lambda match: json.dumps(values[match[1]])[1:-1], json.dumps(template["container"])
    )
    main_container = json.loads(container_json) | {"name": "main"}
    executor = {key: main_container[key] for key in ("image", "imagePullPolicy")} | {"command": ["true"]}
    mounted_volumes = {mount["name"] for mount in main_container["volumeMounts"]}
    pod_spec = {
        "initContainers": [] if is_initless else [executor | {"name": "init"}],
        "containers": [executor | {"name": "supervisor" if is_initless else "wait"}, main_container],
        "restartPolicy": "Never",
        "volumes": [volume for volume in workflow_spec["volumes"] if volume["name"] in mounted_volumes],
        **{key: workflow_spec[key] for key in ("securityContext", "serviceAccountName")},
        **{key: template[key] for key in ("nodeSelector", "tolerations", "activeDeadlineSeconds") if key in template},
    }
    for key, container_patches in yaml.safe_load(workflow_spec["podSpecPatch"]).items():
        containers = {container["name"]: container for container in pod_spec[key]}
        for patch in container_patches:
            containers[patch["name"]].update(patch)
    return pod_spec
