"""The chart on a real Kubernetes with Argo's CRDs, and a MinIO that its pods reach."""

import itertools
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from splatlabel.config.stages import STAGES
from tests.cluster import kubernetes
from tests.cluster.kubernetes import create_resource, get_resource, run_command, run_kubectl
from tests.support.chart import CHART
from tests.support.minio import MinioServer, start_minio

_NAMESPACE_NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def cluster_directory(request):
    cluster_directory = Path(os.environ["CLUSTER_DIRECTORY"])
    kubernetes.start_cluster(cluster_directory)
    run_kubectl("apply", "--server-side", "-f", request.config.getoption("shared") / "argo")
    kubernetes.retry_kubectl("wait", "--for=condition=Established", "crd", "--all")
    kubernetes.retry_kubectl("get", "workflows,workflowtemplates,workflowtaskresults")
    return cluster_directory


@pytest.fixture(scope="session")
def s3(cluster_directory, corpus):
    with start_minio(cluster_directory / "minio", kubernetes.ADDRESS) as server:
        server.upload(corpus, "bucket/scans")
        yield server


@dataclass(frozen=True)
class Release:
    namespace: str
    token: str
    kubeconfig: Path
    """Kubeconfig of an account with only the chart's role for submitters."""
    s3: MinioServer

    def run_submit(self, *arguments, **variables):
        return self.s3.run_cli("submit", *arguments, **{"KUBECONFIG": str(self.kubeconfig)} | variables)

    def submit_and_get_workflows(self, *arguments, **variables):
        """Run `submit` and return the Workflows that it created."""
        result = self.run_submit(*arguments, **variables)
        assert result.returncode == 0, result.stderr
        workflows = {
            item["metadata"]["name"]: item for item in get_resource("workflows", "-n", self.namespace)["items"]
        }
        return [workflows[name] for name in result.stdout.split()]


@pytest.fixture
def install_chart(cluster_directory, s3, tmp_path):
    """Install the chart in a new namespace that admits only pods of Kubernetes's `restricted` standard."""

    def install_chart(**values):
        namespace = f"test-{next(_NAMESPACE_NUMBERS)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        create_resource({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}})
        keys = {name: value for name, value in s3.aws_variables.items() if name != "AWS_ENDPOINT_URL"}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "splatlabel-s3"}, "stringData": keys}
        create_resource(secret, "-n", namespace)
        run_kubectl("create", "serviceaccount", "user", "-n", namespace)
        _create_volume(cluster_directory / f"weights-{namespace}")
        values = {
            "s3": {"endpoint": s3.aws_variables["AWS_ENDPOINT_URL"]},
            "stages": {name: {"cpus": 1, "scratchGb": 1} for name in STAGES},
            "submitters": [{"kind": "ServiceAccount", "name": "user", "namespace": namespace}],
        } | values
        run_command("helm", "install", "release", CHART, "-n", namespace, "-f-", text=yaml.safe_dump(values))
        token = run_kubectl("create", "token", "user", "-n", namespace).stdout.strip()
        return Release(namespace, token, kubernetes.write_kubeconfig(tmp_path / "user", token, namespace=namespace), s3)

    return install_chart


def _create_volume(path):
    path.mkdir()
    path.chmod(0o777)
    spec = {"capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteMany"], "hostPath": {"path": str(path)}}
    create_resource({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": path.name}, "spec": spec})
