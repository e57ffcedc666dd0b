"""The generated YAML and the chart, without a cluster."""

import json
import re
import subprocess
from argparse import ArgumentParser
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from splatlabel.cli.commands import serve
from splatlabel.config.stages import STAGES, get_ancestors
from tests.support.chart import ALL_VALUES, CHART, SPOT_TOLERATION, TEAM_PEER, build_pod_spec

ROOT = Path(__file__).parents[2]
GENERATED = yaml.safe_load((CHART / "files/template.yaml").read_text())
TEMPLATES = {template["name"]: template for template in GENERATED["spec"]["templates"]}


def run_command(*command, text=None):
    return subprocess.run([*map(str, command)], input=text, capture_output=True, text=True, cwd=ROOT)


def render_chart(values):
    result = run_command("helm", "template", CHART, "-f-", text=json.dumps(values))
    assert result.returncode == 0, result.stderr
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(result.stdout)}


def get_templates(objects):
    return {template["name"]: template for template in objects["WorkflowTemplate"]["spec"]["templates"]}


def test_committed_yaml_matches_hera_output(tmp_path):
    assert run_command("hera", "generate", "yaml", "workflows", "--to", tmp_path).returncode == 0
    committed = {path.name: path.read_text() for path in (CHART / "files").iterdir()}
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == committed, "run `make workflows`"


def test_images_chart_and_schema_follow_the_declarations():
    assert {path.parent.name for path in ROOT.glob("stages/*/Dockerfile")} == set(STAGES)
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert schema["properties"]["stages"]["propertyNames"]["enum"] == list(STAGES)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("splatlabel")
    for name, stage in STAGES.items():
        assert ("-cuda\n" in (ROOT / "stages" / name / "Dockerfile").read_text()) == (stage.node_type == "gpu")


def test_each_stage_depends_on_any_result_of_its_upstream():
    dag = TEMPLATES["batch"]["dag"]
    depends = {task["name"]: task.get("depends", "") for task in dag["tasks"]}

    def get_dependencies(name):
        return {
            ancestor
            for direct in re.findall(r"(\w+)\.Succeeded", depends[name])
            for ancestor in (direct, *get_dependencies(direct))
        }

    assert {name: get_dependencies(name) for name in depends} == {
        name: set(get_ancestors(STAGES[name])) for name in STAGES
    }
    for text in depends.values():
        assert text.count(".Succeeded") == text.count(".Failed") == text.count(".Errored") == text.count(".Skipped")
    assert all(template["dag"]["failFast"] is False for template in TEMPLATES.values() if "dag" in template)


@pytest.mark.parametrize("name", STAGES)
def test_only_gpu_stages_request_a_gpu_and_none_uses_a_shell(name):
    template = TEMPLATES[name]
    container = template["container"]
    gpu_markers = ["nvidia.com/gpu" in container["resources"]["limits"], "--device=cuda" in container["args"]]
    gpu_markers += ["5090" in str(template.get("nodeSelector")), "gpus" in str(template.get("synchronization"))]
    assert gpu_markers == [STAGES[name].node_type == "gpu"] * 4
    assert container["command"] == ["python", "-m", f"splatlabel.stages.{name}"]


@pytest.mark.parametrize(
    ("status", "code", "retried"),
    [("Failed", code, code not in "12") for code in ("1", "2", "75", "137", "139", "143", "-1")]
    + [("Error", "1", True)],
)
def test_retries_only_transient_failures(status, code, retried):
    """The expression is valid Python as well."""
    for name in STAGES:
        expression = TEMPLATES[name]["retryStrategy"]["expression"]
        assert eval(expression, {"lastRetry": SimpleNamespace(status=status, exitCode=code)}) == retried


def evaluate_retry_memory(template, retry_count):
    """Return the memory of a pod of `template`. The expression is valid Python as well."""
    resources = yaml.safe_load(template["podSpecPatch"])["containers"][0]["resources"]
    assert resources["requests"] == resources["limits"]
    expression = re.fullmatch(r"{{=(.*)}}Gi", resources["limits"]["memory"])[1]
    parameters = SimpleNamespace(**{item["name"]: item.get("value") for item in template["inputs"]["parameters"]})
    return eval(
        expression, {"asInt": int, "retries": str(retry_count), "inputs": SimpleNamespace(parameters=parameters)}
    )


def test_retry_memory_never_decreases_and_is_capped():
    stages = {"select": {"memoryGb": 2}, "fuse": {"memoryGb": 4}, "fit": {"memoryGb": 20}}
    templates = get_templates(render_chart({"stages": stages, "retries": {"maxMemoryGb": 10}}))
    memory_gb = {name: [evaluate_retry_memory(templates[name], count) for count in (0, 1, 2, 12)] for name in stages}
    assert memory_gb == {"select": [2, 4, 6, 6], "fuse": [4, 8, 10, 10], "fit": [20, 20, 20, 20]}


@pytest.mark.parametrize(("node_count", "expected_limit"), [(1, 12), (4, 3), (50, 12)])
def test_gpu_retries_change_node_only_while_one_remains(node_count, expected_limit):
    templates = get_templates(render_chart({"retries": {"gpuNodeCount": node_count}}))
    strategy = templates["depth"]["retryStrategy"]
    assert int(strategy["limit"]) == expected_limit
    assert strategy.get("affinity") == ({"nodeAntiAffinity": {}} if node_count > 1 else None)
    assert templates["fuse"]["retryStrategy"] == TEMPLATES["fuse"]["retryStrategy"]


@pytest.mark.parametrize("is_initless", [False, True])
def test_argo_containers_meet_the_restricted_standard(is_initless):
    objects = render_chart({"argo": {"initlessPods": is_initless}})
    spec = objects["WorkflowTemplate"]["spec"]
    parameters = {item["name"]: "a" for item in spec["arguments"]["parameters"]}
    pod = build_pod_spec(spec, get_templates(objects)["depth"], parameters, "1,2", is_initless=is_initless)
    assert "{{" not in json.dumps(pod)
    for container in (*pod["initContainers"], *pod["containers"]):
        context = container["securityContext"]
        assert (context["allowPrivilegeEscalation"], context["capabilities"]) == (False, {"drop": ["ALL"]})


@pytest.mark.parametrize("is_read_only", [False, True])
def test_gpu_pods_share_the_compilation_cache_unless_it_is_read_only(is_read_only):
    volume = {"persistentVolumeClaim": {"claimName": "models", "readOnly": is_read_only}}
    templates = get_templates(render_chart({"weights": {"volume": volume}}))
    for name in ("depth", "normals", "fit", "render"):
        container = templates[name]["container"]
        variables = {variable["name"]: variable.get("value") for variable in container["env"]}
        mount_paths = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        assert variables["TORCHINDUCTOR_CACHE_DIR"].startswith(mount_paths["scratch" if is_read_only else "weights"])


def test_default_values_render_the_generated_template():
    objects = render_chart({})
    assert objects["WorkflowTemplate"]["spec"] == GENERATED["spec"]
    assert objects["PersistentVolumeClaim"]["metadata"]["name"] in str(GENERATED["spec"]["volumes"])
    assert set(objects["ConfigMap"]["data"]) == set(re.findall(r"'key': '(\w+)'", str(TEMPLATES)))
    assert not {"Secret", "Deployment", "Service", "NetworkPolicy"} & set(objects)


def test_every_value_is_applied():
    objects = render_chart(ALL_VALUES)
    spec = objects["WorkflowTemplate"]["spec"]
    fit, fuse = (get_templates(objects)[name] for name in ("fit", "fuse"))
    assert (fit["container"]["image"], fuse["container"]["image"]) == ("other/fit:1", "registry.example:5000/a/fuse:7")
    assert (fit["nodeSelector"], fuse["nodeSelector"]) == ({"pool": "h100"}, {"pool": "cpu"})
    assert (fit["tolerations"][1:], fuse["tolerations"]) == ([SPOT_TOLERATION], [SPOT_TOLERATION])
    requests = {"cpu": "8", "memory": "20Gi", "ephemeral-storage": "9Gi", "nvidia.com/gpu": "1"}
    assert fit["container"]["resources"] == {"requests": requests, "limits": {"memory": "20Gi", "nvidia.com/gpu": "1"}}
    assert (fit["inputs"]["parameters"][1]["value"], fit["activeDeadlineSeconds"]) == ("20", 1200000)
    assert yaml.safe_load(fit["podSpecPatch"])["runtimeClassName"] == "nvidia"
    assert fit["container"]["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert {"name": "AWS_ENDPOINT_URL", "value": "http://minio.storage:9000"} in fuse["container"]["env"]
    assert {"name": "shared-0", "mountPath": "/data"} in fuse["container"]["volumeMounts"]
    assert [volume["persistentVolumeClaim"]["claimName"] for volume in spec["volumes"][1:]] == ["models", "scans"]
    assert (spec["serviceAccountName"], spec["imagePullSecrets"]) == ("labels", [{"name": "pull"}])
    assert fit["synchronization"]["semaphores"] == [{"configMapKeyRef": {"name": "labels", "key": "gpus"}}]
    assert objects["ConfigMap"]["data"] == {"gpus": "16", "batches": "48"}
    assert "PersistentVolumeClaim" not in objects


def test_catalog_uses_the_publish_pod_spec_and_is_cluster_internal():
    objects = render_chart(ALL_VALUES)
    pod = objects["Deployment"]["spec"]["template"]
    publish = get_templates(objects)["publish"]
    (container,) = pod["spec"]["containers"]
    for key in ("image", "env", "envFrom", "volumeMounts", "securityContext"):
        assert container[key] == publish["container"][key]
    assert (pod["spec"]["nodeSelector"], pod["spec"]["imagePullSecrets"]) == ({"pool": "cpu"}, [{"name": "pull"}])
    assert [volume["name"] for volume in pod["spec"]["volumes"]] == [
        volume["name"] for volume in container["volumeMounts"]
    ]
    assert container["resources"]["requests"] == {"cpu": "250m", "memory": "8Gi", "ephemeral-storage": "52Gi"}
    serve.add_options(parser := ArgumentParser())
    arguments = parser.parse_args(container["args"])
    assert (arguments.uri, arguments.host, arguments.cache_gb, arguments.interval) == (
        "s3://bucket/a: b",
        "0.0.0.0",
        50,
        5,
    )

    service = objects["Service"]["spec"]
    policy = objects["NetworkPolicy"]["spec"]
    assert (objects["Service"]["metadata"]["name"], service["type"]) == ("labels-catalog", "ClusterIP")
    assert service["selector"] == policy["podSelector"]["matchLabels"] == pod["metadata"]["labels"]
    assert service["ports"][0]["port"] == container["ports"][0]["containerPort"] == arguments.port
    assert policy["ingress"] == [
        {"from": [{"podSelector": {}}, TEAM_PEER], "ports": [{"port": arguments.port, "protocol": "TCP"}]}
    ]


def test_disabling_gpus_removes_all_gpu_settings():
    objects = render_chart({"gpu": {"enabled": False}})
    assert not re.search("nvidia|cuda", str(objects["WorkflowTemplate"]))
    assert get_templates(objects)["fit"]["container"]["image"].endswith("-cpu")


@pytest.mark.parametrize(
    "values",
    [
        {"limits": {"gpus": 0}},
        {"gpus": 3},
        {"stages": {"fitt": {}}},
        {"stages": {"fit": {"memoryGb": "8Gi"}}},
        {"s3": {"secretKey": "hunter2"}},
        {"s3": {"endpoint": "http://me:hunter2@minio"}},
        {"serve": {"out": "s3://bucket/$(AWS_SECRET_ACCESS_KEY)"}},
        {"serve": {"out": "s3://bucket/out", "type": "LoadBalancer"}},
        {"gpu": {"tolerations": [{"efect": "NoSchedule"}]}},
    ],
)
def test_schema_rejects_invalid_values(values):
    assert "schema" in run_command("helm", "template", CHART, "-f-", text=json.dumps(values)).stderr


@pytest.mark.parametrize("values", [{}, ALL_VALUES])
def test_argo_lints_the_template_with_the_workflows(cli, tmp_path, values):
    template = render_chart(values)["WorkflowTemplate"]
    (tmp_path / "template.yaml").write_text(yaml.safe_dump(template))
    command = ["submit", "s3://bucket/scans", "--out=s3://bucket/out", "--segment=a (1)", "--dry-run", "-n", "default"]
    command += ["--template", template["metadata"]["name"], "--set=depth.model={{a}} $(b)"]
    for index, options in enumerate([[], *(["--stage", name] for name in STAGES)]):
        (tmp_path / f"{index}.yaml").write_text(cli(*command, *options).out)
    result = run_command("argo", "lint", "--offline", "-n", "default", tmp_path)
    assert (result.returncode, "no linting errors" in result.stdout) == (0, True), result.stdout + result.stderr
