"""The chart and `submit` against a real API server and an Argo Server."""

import json
import os

import pytest
import requests
import yaml

from splatlabel.workflows.plan import MAX_SEGMENTS_PER_WORKFLOW
from tests.cluster.kubernetes import (
    create_resource,
    get_resource,
    retry_kubectl,
    run_command,
    run_kubectl,
    spawn_process,
)
from tests.cluster.pods import get_parameters, get_reference
from tests.support.chart import ALL_VALUES, CHART
from tests.support.minio import find_free_port, is_listening, wait_until

# An Argo Server answers nothing until this kind exists.
CLUSTER_TEMPLATES = yaml.safe_load("""
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: clusterworkflowtemplates.argoproj.io}
spec:
  group: argoproj.io
  scope: Cluster
  names: {kind: ClusterWorkflowTemplate, plural: clusterworkflowtemplates}
  versions: [{name: v1alpha1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
""")


def get_segments(workflows):
    return [
        name for item in workflows for batch in json.loads(get_parameters(item)["batches"]) for name in batch.split(",")
    ]


def test_the_chart_installs_upgrades_and_passes_strict_validation(install_chart):
    namespace = install_chart(**ALL_VALUES).namespace
    run_command("helm", "upgrade", "release", CHART, "-n", namespace, "--reuse-values", "--set=limits.gpus=9")
    assert get_resource("configmap", ALL_VALUES["name"], "-n", namespace)["data"]["gpus"] == "9"
    manifests = run_command("helm", "get", "manifest", "release", "-n", namespace).stdout
    run_command("helm", "uninstall", "release", "-n", namespace, "--wait")
    for text in (manifests, run_command("helm", "template", CHART).stdout, (CHART / "files/template.yaml").read_text()):
        assert (
            "workflowtemplate"
            in run_kubectl("create", "--dry-run=server", "--validate=strict", "-f-", text=text).stdout
        )


@pytest.mark.parametrize(
    ("account", "allowed"),
    [
        ("splatlabel", {"create workflowtaskresults", "patch workflowtaskresults"}),
        ("user", {"create workflows", "list workflows", "get workflowtemplates/splatlabel"}),
    ],
)
def test_each_account_may_do_only_what_it_needs(install_chart, account, allowed):
    namespace = install_chart().namespace
    actions = ["create workflowtaskresults", "patch workflowtaskresults", "create workflows", "list workflows"]
    actions += ["get workflowtemplates/splatlabel", "patch workflowtemplates/splatlabel", "delete workflows"]
    actions += ["get secrets", "list secrets", "create pods", "get pods", "patch configmaps"]

    def is_allowed(action, target_namespace):
        user = f"--as=system:serviceaccount:{namespace}:{account}"
        return (
            run_kubectl("auth", "can-i", *action.split(), "-n", target_namespace, user, check=False).stdout.strip()
            == "yes"
        )

    assert {action for action in actions if is_allowed(action, namespace)} == allowed
    assert not any(is_allowed(action, "default") for action in allowed)


def test_5015_segments_are_submitted_once_each_in_small_workflows(install_chart, s3):
    release = install_chart()
    names = [str(41000000 + number) for number in range(5015)]
    s3.client.pipe({f"bucket/corpus/base/{name}.rrd": b"0" for name in names})
    command = ["s3://bucket/corpus", "--out=s3://bucket/all"]
    printed = release.run_submit(*command, "--dry-run").stdout
    run_kubectl("create", "--dry-run=server", "--validate=strict", "-f-", text=printed)
    steps = [release.submit_and_get_workflows(*command, *limit) for limit in (["--limit=1"], ["--limit=100"], [], [])]
    assert [len(get_segments(step)) for step in steps] == [1, 99, 4915, 0]
    workflows = [workflow for step in steps for workflow in step]
    assert get_segments(workflows) == names
    assert all(
        len(get_segments([item])) <= MAX_SEGMENTS_PER_WORKFLOW and len(json.dumps(item)) < 8_000 for item in workflows
    )
    assert len(json.dumps(get_resource("workflowtemplate", "splatlabel", "-n", release.namespace))) < 40_000
    assert json.loads(s3.run_cli("status", "s3://bucket/all", "--json").stdout)["segments"]["waiting"] == 5015

    run_kubectl("delete", *get_reference(workflows[3]))
    assert get_segments(release.submit_and_get_workflows(*command)) == get_segments(workflows[3:4])


def test_submit_works_through_an_argo_server(install_chart, cluster_directory, tiny_output):
    release = install_chart()
    port = find_free_port()
    create_resource(CLUSTER_TEMPLATES)
    retry_kubectl("get", "clusterworkflowtemplates")
    run_kubectl("create", "configmap", "workflow-controller-configmap", "-n", release.namespace)
    options = f"--namespaced -n {release.namespace} --auth-mode=client --secure=false --port={port}"
    server = spawn_process(
        cluster_directory, f"argo server {options}", env=os.environ | {"HOME": str(cluster_directory)}
    )
    try:
        wait_until(lambda: is_listening("127.0.0.1", port) or server.poll(), "the Argo Server")
        assert server.poll() is None, (cluster_directory / "argo.log").read_text()
        wait_until(
            lambda: requests.get(f"http://127.0.0.1:{port}/api/v1/version", timeout=60).status_code < 500, "Argo"
        )
        command = ["s3://bucket/scans", "--out=s3://bucket/served", "-n", release.namespace]
        variables = {"ARGO_SERVER": f"127.0.0.1:{port}", "ARGO_SECURE": "false", "KUBECONFIG": "/absent"}
        refused = release.run_submit(*command, **variables, ARGO_TOKEN="Bearer wrong")
        assert (refused.returncode, "access was refused" in refused.stderr) == (2, True), refused.stderr
        assert get_segments(release.submit_and_get_workflows(*command, **variables, ARGO_TOKEN=release.token)) == [
            tiny_output.segment
        ]
        assert release.submit_and_get_workflows(*command, **variables, ARGO_TOKEN=release.token) == []
    finally:
        server.kill()
    assert release.run_submit(*command, **variables).returncode == 75


def test_submit_rejects_invalid_requests(install_chart, corpus):
    release = install_chart()
    source = "s3://bucket/scans"
    out = "--out=s3://bucket/refused"
    admin = {"KUBECONFIG": os.environ["KUBECONFIG"]}
    for result, phrase in (
        (release.run_submit(corpus, out), "pods cannot see"),
        (release.run_submit(source, out, "--segment=404"), "404 is not in"),
        (release.run_submit(out, "--segment=404"), "give its SOURCE"),
        (release.run_submit(source, out, "--stage=fit"), "without --stage"),
        (release.run_submit(source, "--out=s3://absent/out"), "s3://absent/out"),
        (release.run_submit(source, out, "-n", "default"), "access was refused"),
        (release.run_submit(source, out, **admin), "install Argo and the chart"),
    ):
        assert (result.returncode, phrase in result.stderr, "Traceback" in result.stderr) == (2, True, False), (
            result.stderr
        )
    assert not get_resource("workflows", "-n", release.namespace)["items"]
