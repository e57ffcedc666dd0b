"""A real one-node Kubernetes. It must run under tests/cluster/isolated, where it can change nothing of the host."""

import json
import os
import secrets
import subprocess
from pathlib import Path

import yaml

from tests.support.minio import wait_until

NODE, ADDRESS = "real", "10.88.0.1"
API = "https://127.0.0.1:6443"
_PRIVATE_NODE = f"""
ip link set lo up
ip link add cni0 type bridge && ip addr add {ADDRESS}/24 dev cni0 && ip link set cni0 up
for directory in /run /var/lib /var/log; do mount -t tmpfs tmpfs $directory; done
for directory in /proc/sys/vm /proc/sys/kernel; do
    mount --bind $directory $directory
    mount -o remount,bind,ro $directory
done
for directory in $(findmnt --list --noheadings --output TARGET --submounts /sys/fs/cgroup); do
    mount -o remount,bind,ro $directory
done
mount --make-rshared /
openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=kube -addext subjectAltName=IP:127.0.0.1 \
    -keyout tls.key -out tls.crt 2> /dev/null
openssl genrsa -out accounts.key 2048
"""
_CONTAINERD = """
version = 2
root = "{directory}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.internal.v1.tracing"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/splatlabel/pause:latest"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{directory}/cni" }}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "makeIPTablesUtilChains": False,
    "failSwapOn": False,
    "resolvConf": "",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "100Mi"},
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},  # nothing outside the namespaces can reach it
}


def run_command(*command, text=None, check=True):
    result = subprocess.run([*map(str, command)], input=text, capture_output=True, text=True, timeout=600)
    assert not check or result.returncode == 0, f"{command}: {result.stdout}{result.stderr}"
    return result


def run_kubectl(*arguments, **options):
    return run_command("kubectl", *arguments, **options)


def retry_kubectl(*arguments):
    """Repeat a kubectl command that fails while Kubernetes is still initialising an object."""
    wait_until(lambda: run_kubectl(*arguments, check=False).returncode == 0, arguments)


def get_resource(*arguments):
    return json.loads(run_kubectl("get", *arguments, "--output=json").stdout)


def create_resource(manifest, *arguments):
    return json.loads(run_kubectl("create", "-f-", "--output=json", *arguments, text=json.dumps(manifest)).stdout)


def write_kubeconfig(path, token, *, namespace="default"):
    cluster = {"server": API, "certificate-authority": str(Path(os.environ["CLUSTER_DIRECTORY"], "tls.crt"))}
    content = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
        "current-context": "test",
    }
    path.write_text(yaml.safe_dump(content))
    return path


def advertise_resources(node, **resources):
    status = {"status": {"capacity": resources, "allocatable": resources}}
    run_kubectl("patch", "node", node, "--subresource=status", "--type=merge", "--patch", json.dumps(status))
    taint = "node.kubernetes.io/not-ready"
    if taint in str(get_resource("node", node)["spec"]):
        retry_kubectl("taint", "node", node, f"{taint}-")


def spawn_process(cluster_directory, command, **options):
    with (cluster_directory / f"{command.split()[0]}.log").open("a") as log:
        return subprocess.Popen(command.split(), cwd=cluster_directory, stdout=log, stderr=log, **options)


def start_cluster(cluster_directory):
    """Start the node and the control plane. Their processes end with the namespaces."""
    assert os.environ.get("SPLATLABEL_ISOLATED"), "run these tests with `make test-cluster`"
    subprocess.run(["bash", "-ec", _PRIVATE_NODE], cwd=cluster_directory, check=True)
    network = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipMasq": False}
    network["ipam"] = {"type": "host-local", "subnet": "10.88.0.0/24"}
    (cluster_directory / "cni").mkdir()
    (cluster_directory / "cni/pods.conflist").write_text(
        json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [network]})
    )
    (cluster_directory / "containerd.toml").write_text(_CONTAINERD.format(directory=cluster_directory))
    spawn_process(cluster_directory, "containerd --config containerd.toml")
    wait_until(Path("/run/containerd/containerd.sock").exists, "containerd")
    image_import = spawn_process(cluster_directory, "ctr --namespace k8s.io images import images.tar")
    _start_control_plane(cluster_directory)
    assert image_import.wait(1200) == 0, (cluster_directory / "ctr.log").read_text()
    (cluster_directory / "kubelet.yaml").write_text(
        yaml.safe_dump(_KUBELET | {"volumePluginDir": f"{cluster_directory}/volumes"})
    )
    # The disk of its root directory is the node's ephemeral storage.
    node_options = f"--hostname-override {NODE} --node-ip {ADDRESS} --root-dir {cluster_directory}/kubelet"
    spawn_process(cluster_directory, f"kubelet --config kubelet.yaml --kubeconfig admin {node_options}")
    retry_kubectl("wait", "--for=condition=Ready", f"node/{NODE}")
    advertise_resources(NODE, **{"nvidia.com/gpu": "1"})


def _start_control_plane(cluster_directory):
    token = secrets.token_hex(16)
    (cluster_directory / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    os.environ["KUBECONFIG"] = str(write_kubeconfig(cluster_directory / "admin", token))
    os.environ["KUBECACHEDIR"] = str(cluster_directory / "cache")
    spawn_process(cluster_directory, "etcd --data-dir /run/etcd")
    spawn_process(
        cluster_directory,
        """kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --endpoint-reconciler-type=none --tls-cert-file=tls.crt --tls-private-key-file=tls.key
        --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-key-file=accounts.key
        --service-account-signing-key-file=accounts.key --service-account-issuer=test
        --service-cluster-ip-range=10.96.0.0/24 --kubelet-preferred-address-types=InternalIP""",
    )
    retry_kubectl("get", "--raw=/readyz")
    standalone_options = "--kubeconfig admin --leader-elect=false --secure-port=0"
    spawn_process(cluster_directory, f"kube-scheduler {standalone_options}")
    spawn_process(
        cluster_directory,
        f"""kube-controller-manager {standalone_options} --root-ca-file=tls.crt
        --service-account-private-key-file=accounts.key
        --flex-volume-plugin-dir={cluster_directory}/volumes
        --controllers=*,-node-lifecycle-controller""",
    )
