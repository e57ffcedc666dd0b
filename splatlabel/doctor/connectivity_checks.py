"""Checks of the external services: the store and the cluster."""

import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from splatlabel.common.errors import SplatlabelError
from splatlabel.common.storage.store import Store
from splatlabel.doctor.results import CheckResult, DoctorOptions

_PROBE_CONTENT = b"`splatlabel doctor` wrote this file. It may be deleted.\n"


def check_store(options: DoctorOptions) -> Iterator[CheckResult]:
    if options.out is None:
        yield CheckResult("absent", "no store is specified; pass --out URI to check one")
        return
    store = Store(options.out)
    message = f"{store.uri}: writing, reading, listing and deleting work"
    if store.is_local:
        # A missing directory is checked through its ancestor, so that the check does not create it.
        directory = _find_existing_ancestor(Path(store.uri))
        _verify_round_trip(Store(str(directory)))
        message += f", and {shutil.disk_usage(directory).free / 1e9:,.0f} GB are free"
    else:
        _verify_round_trip(store)
    yield CheckResult("ok", message)


def _find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, and otherwise its nearest ancestor that does."""
    return next(candidate for candidate in (path, *path.parents) if os.path.lexists(candidate))


def _verify_round_trip(store: Store) -> None:
    """Write, read, list and delete a probe file."""
    key = f"splatlabel-doctor-{uuid.uuid4().hex}"
    store.write(key, _PROBE_CONTENT)
    try:
        is_readable = store.read(key) == _PROBE_CONTENT and key in store.list_entries()
    finally:
        _remove_probe(store, key)
    if not is_readable:
        raise SplatlabelError(f"{store.uri}: a newly written file cannot be read back or listed", "use other storage")


def _remove_probe(store: Store, key: str) -> None:
    try:
        store.remove(key)
    except SplatlabelError as error:
        raise type(error)(f"deleting failed, so the probe file remains: {error.cause}", error.remedy) from error


def check_cluster(options: DoctorOptions) -> Iterator[CheckResult]:
    has_kubeconfig = os.environ.get("KUBECONFIG") or Path("~/.kube/config").expanduser().exists()
    if not options.server and not has_kubeconfig:
        yield CheckResult("absent", "no cluster is configured; set KUBECONFIG, or pass an Argo Server with --server")
        return
    from splatlabel.workflows import submit
    from splatlabel.workflows.cluster import connect_to_cluster
    from splatlabel.workflows.template import TEMPLATE_NAME

    cluster = connect_to_cluster(server=options.server, namespace=options.namespace)
    template = options.template or TEMPLATE_NAME
    # These are the read-only requests that `submit` makes before it creates anything.
    image = submit.get_stage_containers(cluster, template)["select"].image
    submit.get_active_segments(cluster, Store(options.out or "."))
    yield CheckResult(
        "ok",
        f"{cluster.name}, namespace {cluster.namespace}: "
        f"Workflows can be listed, and the template {template} runs `select` in {image}",
    )
