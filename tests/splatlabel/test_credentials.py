"""Credentials in arguments and settings are rejected without being printed or stored."""

import json
import logging

import pytest

import splatlabel
from splatlabel.common.credentials import has_credentials, redact_credentials
from splatlabel.common.errors import InputError, TransientError

SECRET = "hunter2" * 5
URIS = [
    f"s3://KEY:{SECRET}@bucket/x",
    f"s3://KEY:{SECRET}/with/slash@bucket/x",
    f"s3://KEY:123/{SECRET}+#? @@bucket/x",
    f"s3:/KEY:{SECRET}@bucket/x",
    f"KEY:{SECRET}/x@bucket/x",
    f"https://{SECRET}@example.invalid/scan.zip",
    f"https://example.invalid/scan.zip?X-Amz-Expires=60&X-Amz-Signature={SECRET}",
    f"https://example.invalid/scan.zip?e=1&h={SECRET}",
    f"s3://bucket/scan.zip?Expires=1&Signature={SECRET}",
    f"hf://{SECRET}@datasets/a/b",
    f"rerun+http://me:{SECRET}/x@127.0.0.1:1",
    f"rerun+http://127.0.0.1:1?token={SECRET}",
    f"hf_{SECRET}",
]
COMMANDS = [
    "run {uri} --out {out}",
    "run {out} --out {uri}",
    "run {out} --out {out} --set depth.model={uri}",
    "run {out} --out {out} --set=publish.catalog={uri}",
    "run {out} --out {out} --catalog {uri}",
    "run {out} --out {out} --config {uri}",
    "run {out} --out {out} --unknown-option {uri}",
    "stage select {uri} --out {out} --batch 1",
    "submit {uri} --out {out} --segment 1 --dry-run",
    "submit {out} --out {out} --server {uri}",
    "status {uri}",
    "serve {uri}",
    "view {uri} 1",
    "export {out} --out {uri}",
    "report {uri}",
    "clean {uri}",
    "simulate --out {uri}",
    "demo --out {uri}",
    "doctor --out {uri}",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_rejects_credentials(cli, tmp_path, command):
    for uri in URIS:
        result = cli(*(word.format(uri=uri, out=tmp_path) for word in command.split()))
        result.assert_input_error("credentials")
        assert SECRET not in result.out + result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("template", ['[depth]\nmodel = "{}"', '[publish]\ncatalog = ["{}"]', '"{}" = 1'])
def test_config_file_with_credentials_is_rejected(cli, tmp_path, template):
    for uri in URIS:
        (tmp_path / "settings.toml").write_text(template.format(uri))
        result = cli("run", tmp_path, "--out", tmp_path / "out", "--config", tmp_path / "settings.toml")
        result.assert_input_error("settings.toml", "credentials")
        assert SECRET not in result.out + result.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("uri", URIS)
def test_python_api_rejects_credentials(tmp_path, uri):
    for call in (
        lambda: splatlabel.run(uri, out=tmp_path),
        lambda: splatlabel.run(tmp_path, out=uri),
        lambda: splatlabel.run(tmp_path, out=tmp_path, settings={"normals.model": uri}),
        lambda: splatlabel.open_scan(uri),
        lambda: splatlabel.LabelDataset(uri),
    ):
        with pytest.raises(InputError, match="credentials") as error_info:
            call()
        assert SECRET not in str(error_info.value)
        assert error_info.value.__context__ is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "value",
    [
        "s3://bucket/me@home/scan 10:30",
        "hf://datasets/rerun/arkitscenes-rrd@refs/pr/1",
        "rerun+http://127.0.0.1:51234/dataset/scans?segment_id=41048190",
        "/data/R&D-design=2/why?/a:b@c",
        "./room:a@home",
        "scan_10:30@home.zip",
        "--out=2026-01-07T10:30:00/me@home",
        "s3://bucket/device=ipad:2/user=me@example.invalid/scan",
        "--recipe=fast&normals.tokens=1200",
        "depth.model=depth-anything/prompt-depth-anything-vitl-hf",
    ],
)
def test_ordinary_names_are_accepted_and_not_redacted(value):
    assert not has_credentials(value)
    assert redact_credentials(value) == value


def test_urls_quoted_by_libraries_are_redacted_in_errors_and_logs(cli, capsys):
    message = f'no connection to "http://me:{SECRET}@proxy:1/a" for https://cdn.invalid/b?Policy={SECRET} yet'
    expected = 'no connection to "http://***@proxy:1/a" for https://cdn.invalid/b?*** yet'
    assert str(TransientError(message, "retry")) == f"{expected}; retry"
    cli("settings")  # installs the command line's log handler
    logging.getLogger("splatlabel").error("unexpected failure", exc_info=ValueError(message))
    assert f"ValueError: {expected}" in capsys.readouterr().err


def test_secrets_stored_by_version_0_1_0_are_masked_in_status_and_report(cli, tmp_path):
    url = f"https://me:{SECRET}@example.invalid/weights"
    source = {"kind": "plain", "uri": f"https://example.invalid/kitchen.zip?sig={SECRET}", "segment": "kitchen"}
    request = {"source": source, "preset": "fast", "overrides": {"depth": {"model": url}}}
    outcome = {"status": "failed", "stage": "select", "reason": f"{url}: not found", "request": request}
    (tmp_path / "segments/kitchen").mkdir(parents=True)
    (tmp_path / "segments/kitchen/outcome.json").write_text(json.dumps(outcome))
    assert cli("report", tmp_path).exit_code == 0
    pages = [(tmp_path / "report" / key).read_text() for key in ("index.html", "scans/kitchen.html")]
    for text in (cli("status", tmp_path).out, cli("status", tmp_path, "--json").out, *pages):
        assert "https://***@example.invalid/weights" in text
        assert SECRET not in text
