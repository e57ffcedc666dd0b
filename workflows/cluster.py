"""Cluster clients: through an Argo Server, or through the Kubernetes API with a kubeconfig."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import kubernetes
import requests
import urllib3
import yaml
from hera.exceptions import HeraException
from hera.workflows import Workflow, WorkflowsService
from hera.workflows import models as m

from splatlabel.common.errors import InputError, TransientError, reject_credentials

_TIMEOUT_S = 60


class Cluster(Protocol):
    name: str
    namespace: str

    def get_template(self, name: str) -> m.WorkflowTemplate: ...
    def list_workflows(self, selector: str) -> list[m.Workflow]: ...
    def create_workflow(self, workflow: Workflow) -> m.Workflow: ...


def connect_to_cluster(*, server: str | None, namespace: str | None) -> Cluster:
    return _ArgoServerClient(server, namespace) if server else _KubernetesClient(namespace)


@contextmanager
def translate_cluster_errors(cluster: Cluster, action: str) -> Iterator[None]:
    """Convert either client's exceptions to `InputError` or `TransientError`. `action` names the request."""
    prefix = f"{cluster.name}: could not {action} in namespace {cluster.namespace}"
    try:
        yield
    except (HeraException, kubernetes.client.ApiException) as error:
        is_hera = isinstance(error, HeraException)
        status = getattr(error, "status_code" if is_hera else "status", 500)
        cause = str(error) if is_hera else f"{status} {getattr(error, 'body', '')}".strip()
        if status == 404:
            raise InputError(f"{prefix}: not found", "install Argo and the chart, or check --namespace") from error
        if status in (401, 403):
            remedy = "log in as an account that is among the chart's `submitters`"
            raise InputError(f"{prefix}: access was refused", remedy) from error
        if 400 <= status < 500 and status != 429:
            raise InputError(f"{prefix}: {cause}", "upgrade the chart to this version of splatlabel") from error
        raise TransientError(f"{prefix}: {cause}", "repeat the command to resume") from error
    except requests.exceptions.SSLError as error:
        raise InputError(f"{prefix}: {error}", "name the server's certificate in REQUESTS_CA_BUNDLE") from error
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise TransientError(f"{prefix}: {error}", "check the address, then repeat the command to resume") from error


class _TimeoutSession(requests.Session):
    """Hera sets no timeout, and a server that is still starting accepts connections without answering."""

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        return super().send(request, **options | {"timeout": _TIMEOUT_S})


class _ArgoServerClient:
    def __init__(self, server: str, namespace: str | None) -> None:
        scheme = "http" if os.environ.get("ARGO_SECURE") == "false" else "https"
        self.name = server if "://" in server else f"{scheme}://{server}"
        reject_credentials(self.name, "the Argo Server's address")
        self.namespace = namespace or "default"
        self._service = WorkflowsService(
            host=f"{self.name.rstrip('/')}/",
            token=os.environ.get("ARGO_TOKEN"),
            namespace=self.namespace,
            verify_ssl=os.environ.get("ARGO_INSECURE_SKIP_VERIFY") != "true",
            session=_TimeoutSession(),
        )

    def get_template(self, name: str) -> m.WorkflowTemplate:
        return self._service.get_workflow_template(name)

    def list_workflows(self, selector: str) -> list[m.Workflow]:
        return self._service.list_workflows(label_selector=selector).items or []

    def create_workflow(self, workflow: Workflow) -> m.Workflow:
        return self._service.create_workflow(m.WorkflowCreateRequest(workflow=workflow.build()))


class _KubernetesClient:
    def __init__(self, namespace: str | None) -> None:
        try:
            path = os.environ.get("KUBECONFIG", "~/.kube/config")
            context = kubernetes.config.list_kube_config_contexts(path)[1]
            self._api = kubernetes.client.CustomObjectsApi(kubernetes.config.new_client_from_config(path))
        except (kubernetes.config.ConfigException, yaml.YAMLError, OSError) as error:
            # The error's own text may quote a line of the file, and so a token.
            remedy = "set KUBECONFIG, name an Argo Server with --server, or use --dry-run"
            raise InputError(f"{path}: not a kubeconfig with a current context", remedy) from error
        self.name = context["name"]
        self.namespace = namespace or context["context"].get("namespace", "default")
        self._api_coordinates = ("argoproj.io", "v1alpha1", self.namespace)

    def get_template(self, name: str) -> m.WorkflowTemplate:
        get_objects = self._api.get_namespaced_custom_object
        return m.WorkflowTemplate(
            **get_objects(*self._api_coordinates, "workflowtemplates", name, _request_timeout=_TIMEOUT_S)
        )

    def list_workflows(self, selector: str) -> list[m.Workflow]:
        get_objects = self._api.list_namespaced_custom_object
        response = get_objects(
            *self._api_coordinates, "workflows", label_selector=selector, _request_timeout=_TIMEOUT_S
        )
        return [m.Workflow(**item) for item in response["items"]]

    def create_workflow(self, workflow: Workflow) -> m.Workflow:
        create_object = self._api.create_namespaced_custom_object
        return m.Workflow(
            **create_object(*self._api_coordinates, "workflows", workflow.to_dict(), _request_timeout=_TIMEOUT_S)
        )
