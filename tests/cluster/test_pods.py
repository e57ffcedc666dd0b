"""The templates as real pods, on a real kubelet."""

import json
import shlex
import shutil
import time
from importlib.metadata import version

from splatlabel.config.stages import STAGES
from tests.cluster.kubernetes import NODE, advertise_resources, create_resource, get_resource, run_command, run_kubectl
from tests.cluster.pods import get_parameters, get_reference, run_workflow, start_pod, wait_for_pod
from tests.support.catalog_fixtures import query_layer_names
from tests.support.layer_comparison import assert_close_labels
from tests.support.minio import wait_until
from tests.support.runs import QUICK_OPTIONS, TINY_OPTIONS, PipelineOutput

GPU_PRODUCT_LABEL = "nvidia.com/gpu.product"


def get_status(s3, out):
    return json.loads(s3.run_cli("status", out, "--json").stdout)


def wait_for_catalog_url(release):
    """Return the address behind the chart's Service, since this cluster has neither DNS nor kube-proxy."""

    def get_ready_addresses():
        selector = "--selector=kubernetes.io/service-name=splatlabel-catalog"
        slices = get_resource("endpointslices", "-n", release.namespace, selector)["items"]
        endpoints = [endpoint for item in slices for endpoint in item.get("endpoints") or ()]
        return [endpoint["addresses"][0] for endpoint in endpoints if endpoint["conditions"].get("ready")]

    return f"rerun+http://{wait_until(get_ready_addresses, 'the catalog')[0]}:51234"


def test_pods_label_a_batch_past_a_bad_and_a_short_scan(
    install_chart, s3, corpus, three_scan_corpus, tiny_output, tmp_path
):
    out = "s3://bucket/labels (1)"
    release = install_chart(
        gpu={"enabled": False}, serve={"out": out, "cacheGb": 1, "memoryGb": 1, "intervalSeconds": 600}
    )
    scans = shutil.copytree(corpus, shutil.copytree(three_scan_corpus, tmp_path / "scans"), dirs_exist_ok=True)
    bad, short = sorted(path.stem for path in three_scan_corpus.glob("base/*"))[:2]
    s3.upload(scans, "bucket/mixed; echo")
    s3.client.pipe_file(f"bucket/mixed; echo/depth/{bad}.rrd", b"RRF2")
    before = s3.list_etags("bucket/mixed; echo")
    command = ["s3://bucket/mixed; echo", "--out", out, "--preset=offline", *TINY_OPTIONS]
    command += [f"--segment={name}" for name in (bad, short, tiny_output.segment)]

    catalog = wait_for_catalog_url(release)
    (workflow,) = release.submit_and_get_workflows(*command, "--catalog", catalog)
    pod_results = run_workflow(workflow)
    assert {stage: code for stage, (code, _) in pod_results.items()} == dict.fromkeys(list(STAGES)[1:], 2), pod_results
    output = PipelineOutput(s3.download(out.removeprefix("s3://"), tmp_path / "out"), tiny_output.segment)
    assert_close_labels(output, tiny_output)
    assert query_layer_names(catalog) == {
        output.segment: set(output.layer_paths) | {path.name for path in corpus.iterdir()}
    }
    assert s3.list_etags("bucket/mixed; echo") == before
    status = get_status(s3, out)
    assert [status["segments"][state] for state in ("labelled", "skipped", "failed", "total")] == [1, 1, 1, 3]

    visible = [log for _, log in pod_results.values()] + [
        run_command("helm", "get", "all", "release", "-n", release.namespace).stdout
    ]
    visible += [json.dumps(get_resource("pods,workflows,configmaps", "-n", release.namespace)), json.dumps(status)]
    assert not any(s3.secret_key in text for text in visible)
    assert not any(s3.secret_key.encode() in path.read_bytes() for path in output.root.rglob("*") if path.is_file())

    s3.client.put_file(str(scans / "depth" / f"{bad}.rrd"), f"bucket/mixed; echo/depth/{bad}.rrd")
    (rerun,) = release.submit_and_get_workflows(*shlex.split(status["failures"][0]["rerun"]["workflow"])[2:])
    assert json.loads(get_parameters(rerun)["batches"]) == [bad]
    assert [(stage, code) for stage, (code, _) in run_workflow(rerun).items()] == [("select", 0)]
    assert get_status(s3, out)["failures"] == []
    assert release.submit_and_get_workflows(*command) == []
    assert len(release.submit_and_get_workflows(*command, "--set=fit.seed=1")) == 1
    assert get_status(s3, out)["resubmitted"] == 3


def test_gpu_pods_are_scheduled_only_on_a_5090_and_fail_without_its_gpu(
    install_chart, s3, scannerapp_export, scannerapp_output
):
    release = install_chart(image={"tag": f"{version('splatlabel')}-cpu"})
    out = "s3://bucket/gpu"
    other = {"metadata": {"name": "other", "labels": {GPU_PRODUCT_LABEL: "NVIDIA-A10"}}}
    other["spec"] = {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}
    create_resource({"apiVersion": "v1", "kind": "Node", **other})
    advertise_resources(
        "other", cpu="64", memory="512Gi", pods="99", **{"nvidia.com/gpu": "8", "ephemeral-storage": "1Ti"}
    )
    s3.upload(scannerapp_export, "bucket/All_Data")
    (workflow,) = release.submit_and_get_workflows("s3://bucket/All_Data", "--out", out, *QUICK_OPTIONS)
    assert get_parameters(workflow)["ingest"] == "true"
    assert [wait_for_pod(start_pod(workflow, name, scannerapp_output.segment))[0] for name in ("ingest", "select")] == [
        0,
        0,
    ]

    pods = [start_pod(workflow, name, scannerapp_output.segment) for name in STAGES if STAGES[name].node_type == "gpu"]

    def get_scheduling_message(pod):
        return "".join(
            item.get("message", "") for item in get_resource(*get_reference(pod))["status"].get("conditions", [])
        )

    for pod in pods:
        wait_until(
            lambda pod=pod: "2 node(s) didn't match Pod's node affinity/selector" in get_scheduling_message(pod),
            "a refusal",
        )
    run_kubectl("label", "node", NODE, f"{GPU_PRODUCT_LABEL}=NVIDIA-GeForce-RTX-5090")
    for pod in pods:
        code, log = wait_for_pod(pod)
        assert get_resource(*get_reference(pod))["spec"]["nodeName"] == NODE
        # A stage whose ancestor has failed already is not retried.
        assert code in ((75,) if pod["metadata"]["generateName"] in ("depth-", "normals-") else (2, 75)), log
    status = get_status(s3, out)
    assert "sees no GPU" in status["failures"][0]["reason"]
    assert [status["stages"][name]["done"] for name in ("select", "depth", "normals")] == [1, 0, 0]
    time.sleep(1)  # records and Workflows have timestamps in whole seconds
    rerun = shlex.split(status["failures"][0]["rerun"]["workflow"])[2:]
    assert [len(release.submit_and_get_workflows(*rerun)) for _ in range(2)] == [
        1,
        0,
    ]  # the first Workflow has not ended
    assert get_status(s3, out)["resubmitted"] == 1
