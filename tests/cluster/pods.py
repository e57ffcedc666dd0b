"""Running a Workflow's templates as plain pods, since the tests have no Argo controller."""

import graphlib
import json
import re

from tests.cluster.kubernetes import create_resource, get_resource, run_kubectl
from tests.support.chart import build_pod_spec
from tests.support.minio import wait_until


def get_templates(workflow):
    name, namespace = workflow["spec"]["workflowTemplateRef"]["name"], workflow["metadata"]["namespace"]
    spec = get_resource("workflowtemplate", name, "-n", namespace)["spec"]
    return spec, {template["name"]: template for template in spec["templates"]}


def get_parameters(workflow):
    return {item["name"]: item["value"] for item in workflow["spec"]["arguments"]["parameters"]}


def start_pod(workflow, stage, batch):
    spec, templates = get_templates(workflow)
    pod = build_pod_spec(spec, templates[stage], get_parameters(workflow), batch)
    metadata = {"generateName": f"{stage}-", "namespace": workflow["metadata"]["namespace"]}
    return create_resource({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod})


def get_reference(manifest):
    return manifest["kind"], manifest["metadata"]["name"], "-n", manifest["metadata"]["namespace"]


def wait_for_pod(pod):
    """Wait until `pod` has terminated, and return its exit code and its log."""
    wait_until(
        lambda: get_resource(*get_reference(pod))["status"]["phase"] in ("Succeeded", "Failed"), get_reference(pod), 400
    )
    statuses = get_resource(*get_reference(pod))["status"]["containerStatuses"]
    (state,) = (status["state"] for status in statuses if status["name"] == "main")
    return state["terminated"]["exitCode"], run_kubectl("logs", *get_reference(pod)[1:], "--container=main").stdout


def run_workflow(workflow):
    """Run a one-batch Workflow and return each stage's exit code and log. The last sets its phase, as in Argo."""
    _, templates = get_templates(workflow)
    parameters = get_parameters(workflow)
    pod_results = {}
    (batch,) = json.loads(parameters["batches"])
    (fan_out,) = templates[workflow["spec"]["entrypoint"]]["dag"]["tasks"]
    tasks = {task["name"]: task for task in templates[fan_out["template"]].get("dag", {"tasks": [fan_out]})["tasks"]}
    order = graphlib.TopologicalSorter(
        {name: re.findall(r"(\w+)\.Failed", tasks[name].get("depends", "")) for name in tasks}
    )
    order.prepare()
    while ready_stages := order.get_ready():
        enabled_stages = [name for name in ready_stages if "when" not in tasks[name] or parameters["ingest"] == "true"]
        pods = {name: start_pod(workflow, tasks[name]["template"], batch) for name in enabled_stages}
        pod_results |= {name: wait_for_pod(pod) for name, pod in pods.items()}
        order.done(*ready_stages)
    phase = "Failed" if list(pod_results.values())[-1][0] else "Succeeded"
    run_kubectl("patch", *get_reference(workflow), "--type=merge", "--patch", json.dumps({"status": {"phase": phase}}))
    return pod_results
