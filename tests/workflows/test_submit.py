"""Planning Workflows. tests/cluster submits them."""

import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hera.workflows import models as m

from splatlabel.common.errors import TransientError
from splatlabel.common.models import checkpoints
from splatlabel.common.storage.store import Store
from splatlabel.config import serialization
from splatlabel.config.settings import read_overrides
from splatlabel.workflows import plan
from splatlabel.workflows.template import TEMPLATE

REMOTE_ARGUMENTS = ["s3://absent/scans", "--out", "s3://absent/out"]


@pytest.fixture
def dry_run(cli, monkeypatch):
    """Return a function that runs `submit --dry-run` and returns the parameters of each Workflow."""
    monkeypatch.setenv("KUBECONFIG", "/absent")
    monkeypatch.setattr("s3fs.S3FileSystem._call_s3", lambda *_, **__: pytest.fail("the dry run sent a request to S3"))

    def run_submit(*arguments):
        result = cli("submit", *arguments, "--dry-run")
        assert result.exit_code == 0, result.err
        parameter_lists = [workflow["spec"]["arguments"]["parameters"] for workflow in yaml.safe_load_all(result.out)]
        return [{parameter["name"]: parameter["value"] for parameter in parameters} for parameters in parameter_lists]

    return run_submit


def get_segments(workflows):
    return [name for workflow in workflows for batch in json.loads(workflow["batches"]) for name in batch.split(",")]


@pytest.mark.parametrize(("width", "batch_size"), [(8, 10), (8, 1), (8, 100), (128, 10), (128, 100)])
def test_5015_segments_are_planned_once_each_and_far_below_the_size_limit(dry_run, tmp_path, width, batch_size):
    names = [f"{number:0{width}}" for number in range(5015)]
    (tmp_path / "list").write_text("\n".join(names))
    workflows = dry_run(*REMOTE_ARGUMENTS, "--segments", tmp_path / "list", "--batch-size", batch_size)
    assert get_segments(workflows) == names
    for workflow in workflows:
        batches = json.loads(workflow["batches"])
        assert max(batch.count(",") + 1 for batch in batches) <= batch_size
        assert sum(map(plan.estimate_status_bytes, batches)) + len(TEMPLATE.to_yaml()) < 0.55 * 2**20
    assert (width, batch_size) != (8, 10) or len(workflows) == 21


def test_a_limit_takes_the_first_segments_and_a_corpus_needs_no_ingest(dry_run, three_scan_corpus, scannerapp_export):
    all_workflows = dry_run(three_scan_corpus, *REMOTE_ARGUMENTS[1:])
    assert (
        get_segments(dry_run(three_scan_corpus, *REMOTE_ARGUMENTS[1:], "--limit=2")) == get_segments(all_workflows)[:2]
    )
    assert (len(get_segments(all_workflows)), all_workflows[0]["ingest"]) == (3, "false")
    assert dry_run(scannerapp_export, *REMOTE_ARGUMENTS[1:])[0]["ingest"] == "true"


@pytest.mark.parametrize(
    "content",
    [
        b"007\nb\xc3\xa9 (2)\n",
        "\ufeff007\r\n\r\n bé (2) \r\n007".encode(),
        "007\r\nbé (2)\r\n".encode("utf-16"),
        "007\rbé (2)\r".encode("cp1252"),
        'Segment,score\n"007",1\n# worst\nbé (2),2\n,\n'.encode(),
        "sep=;\nThe worst\nfold;video_id\na;007\nb;bé (2)\n".encode(),
    ],
)
def test_segment_list_is_independent_of_encoding_and_dialect(dry_run, tmp_path, content):
    (tmp_path / "list.csv").write_bytes(content)
    assert get_segments(dry_run(*REMOTE_ARGUMENTS, "--segments", tmp_path / "list.csv")) == ["007", "bé (2)"]


def test_settings_reach_the_pod_verbatim_without_expansion(dry_run):
    settings = ["depth.model=/a b/{{workflow.uid}}&$(AWS_SECRET_ACCESS_KEY)%41='\"", "fuse.refine_poses=false"]
    (workflow,) = dry_run(
        *REMOTE_ARGUMENTS, "--segment=1", "--preset=fast", *(f"--set={setting}" for setting in settings)
    )
    assert not set(workflow["recipe"]) & set("{}$'\" ")
    assert serialization.decode_recipe(workflow["recipe"]) == ("fast", read_overrides(None, settings))


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ([*REMOTE_ARGUMENTS, "--segment=a,b"], "not a segment id"),
        ([*REMOTE_ARGUMENTS, "--segment=$(id)"], "not a segment id"),
        (["s3://a/$(AWS_SECRET_ACCESS_KEY)", *REMOTE_ARGUMENTS[1:], "--segment=1"], "would expand"),
        (["s3://a/b", "--out=s3://a/{{workflow.uid}}", "--segment=1"], "would expand"),
        (["s3://me:hunter2@a/b", *REMOTE_ARGUMENTS[1:], "--segment=1"], "password"),
        (
            [*REMOTE_ARGUMENTS, "--segment=1", "--catalog=rerun+http://a/$(AWS_SECRET_ACCESS_KEY)"],
            "rerun+http://HOST:PORT",
        ),
        ([*REMOTE_ARGUMENTS, "--segment=1", "--catalog=rerun+http://me:hunter2@a"], "RERUN_DB_TOKEN"),
        ([*REMOTE_ARGUMENTS, "--segment=1", "--catalog=rerun+http://a", "--stage=fit"], "give --catalog to `publish`"),
        ([*REMOTE_ARGUMENTS, "--limit=0"], "--limit 0"),
        ([*REMOTE_ARGUMENTS, "--batch-size=101"], "1 to 100"),
        ([*REMOTE_ARGUMENTS, "--segments=absent.txt"], "absent.txt"),
        ([*REMOTE_ARGUMENTS, "--segments=/dev/null"], "names no segment"),
        ([*REMOTE_ARGUMENTS, "--segment=1", "--set=fit.stpes=1"], "fit.steps"),
        (REMOTE_ARGUMENTS[1:], "give a SOURCE"),
    ],
)
def test_rejects_invalid_usage_with_one_message(cli, arguments, phrase):
    cli("submit", *arguments, "--dry-run").assert_input_error(phrase)


@pytest.fixture
def created_workflows(monkeypatch):
    """Replace the cluster with a mock, and return the list of the Workflows that are created in it."""
    template = TEMPLATE.build()
    created = []
    containers = {item.name: item.container for item in template.spec.templates}
    containers["select"].volume_mounts.append(m.VolumeMount(name="shared-0", mount_path="/"))
    cluster = SimpleNamespace(
        name="test", namespace="test", get_template=lambda _: template, list_workflows=lambda _: []
    )
    cluster.create_workflow = lambda workflow: created.append(workflow.build()) or created[-1]
    monkeypatch.setattr("splatlabel.workflows.submit.connect_to_cluster", lambda **_: cluster)
    return created


def test_all_workflows_of_a_submission_get_one_commit_per_hub_model(created_workflows, cli, monkeypatch, tmp_path):
    resolved_models = []

    def fetch_commit(model, _revision, _file_name):
        resolved_models.append(model)
        if "moge" in model:
            raise TransientError(f"{model}: HTTP 503")
        return str(len(resolved_models)) * 40

    monkeypatch.setattr(checkpoints, "fetch_commit", fetch_commit)
    monkeypatch.setattr(plan, "MAX_SEGMENTS_PER_WORKFLOW", 1)
    for name in ("1", "2"):
        Store(str(tmp_path / "scans")).write(f"base/{name}.rrd", b"0")
    options = ["--out", tmp_path / "out", "--batch-size=1", "--set=depth.model=lab/depth"]
    result = cli("submit", tmp_path / "scans", *options)
    assert (result.exit_code, "HTTP 503; each pod will resolve" in result.err) == (0, True), result.err
    assert resolved_models == ["lab/depth", "Ruicheng/moge-2-vitl-normal"]
    assert len(created_workflows) == 2
    for workflow in created_workflows:
        parameters = {item.name: item.value for item in workflow.spec.arguments.parameters}
        assert parameters["model_commits"] == "lab/depth@main=" + "1" * 40
        assert "revision" not in parameters["recipe"]  # as a setting, the commit would invalidate stored results


def test_a_catalog_reaches_the_pods_and_labelled_segments_are_only_registered(output, cli, created_workflows):
    url = "rerun+http://splatlabel-catalog:51234/my%20scans"
    command = ["submit", "--out", output.root, "--segment", output.segment]
    for options in ([], ["--catalog", url], ["--catalog", url, "--set=fit.seed=1"]):
        assert cli(*command, *options).exit_code == 0
    assert [item.spec.entrypoint for item in created_workflows] == ["only-publish", "label"]
    assert all(
        {item.name: item.value for item in workflow.spec.arguments.parameters}["catalog"] == url
        for workflow in created_workflows
    )


def test_make_passes_uris_verbatim(three_scan_corpus, tmp_path):
    source = shutil.copytree(three_scan_corpus, tmp_path / "it's `here`; #1")
    command = ["make", "--silent", "--assume-old=install", "submit", f"SOURCE={source}", "OUT=s3://a/b c", "LIMIT=2"]
    printed = subprocess.check_output([*command, "ARGS=--dry-run"], cwd=Path(__file__).parents[2])
    parameters = {item["name"]: item["value"] for item in yaml.safe_load(printed)["spec"]["arguments"]["parameters"]}
    assert (parameters["source"], parameters["out"], len(get_segments([parameters]))) == (str(source), "s3://a/b c", 2)


def test_missing_kubeconfig_error_names_the_alternatives(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("ARGO_SERVER", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    cli("submit", *REMOTE_ARGUMENTS).assert_input_error(str(tmp_path / "config"), "--server", "--dry-run")
