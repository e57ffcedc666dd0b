"""The WorkflowTemplate, derived from the stages' declarations. The chart installs it with a cluster's own values."""

from importlib.metadata import version

from hera.workflows import DAG, Container, Parameter, Resources, RetryStrategy, Task, WorkflowTemplate
from hera.workflows import models as m

from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.models.checkpoints import COMMITS_VARIABLE
from splatlabel.common.pipeline.stage import Stage
from splatlabel.config.stages import STAGES, get_ancestors

TEMPLATE_NAME = "splatlabel"
ALL_STAGES_ENTRYPOINT = "label"
"""The entry point that runs every stage."""
_CATALOG_ARGUMENT = "--catalog={{workflow.parameters.catalog}}"
_USER_ID = 10001
_DEADLINE_S = 3600  # a pod that exceeds it is retried, and continues with the remaining segments
_SEGMENTS_PARAMETER = "{{inputs.parameters.segments}}"
_RETRY_STRATEGY = RetryStrategy(
    limit=12,  # exceeds the default batch size, so each segment is tried even if all the others crash their pod
    retry_policy="Always",
    # Eviction, preemption and OOM kills end with a signal, or with no exit code at all.
    expression='lastRetry.status == "Error" or lastRetry.exitCode not in '
    f'["{SplatlabelError.exit_code}", "{InputError.exit_code}"]',
    backoff=m.Backoff(duration="10s", factor=m.IntOrString(root=2), cap="5m"),
)
_MAX_RETRY_MEMORY_GB = 16  # a pod that fits no node stays pending indefinitely, and keeps its semaphores
# Every retry gets more memory, because Argo exposes only the last exit code, and an earlier pod may have run out.
_MEMORY_EXPRESSION = (
    "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), "
    "asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
)
_OOM_RETRY_PATCH = f"""containers:
- name: main
  resources:
    requests:
      memory: "{_MEMORY_EXPRESSION}"
    limits:
      memory: "{_MEMORY_EXPRESSION}"
"""
# Argo gives its own containers no security context, and the `restricted` Pod Security Standard rejects such a pod.
_EXECUTOR_PATCH = """initContainers:
- name: init
  securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
containers:
- name: wait
  securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
"""
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


def get_stage_entrypoint(stage: str) -> str:
    """Return the entry point that runs only `stage`."""
    return f"only-{stage}"


def _build_semaphore(key: str) -> m.Synchronization:
    """Return a concurrency limit that, unlike `parallelism`, applies across Workflows."""
    return m.Synchronization(
        semaphores=[m.SemaphoreRef(config_map_key_ref=m.ConfigMapKeySelector(name=TEMPLATE_NAME, key=key))]
    )


def _build_container(stage: Stage) -> Container:
    is_gpu_stage = stage.node_type == "gpu"
    resources = stage.resources
    # Libraries would otherwise start a thread for each of the node's cores.
    cpu_request = m.EnvVarSource(resource_field_ref=m.ResourceFieldSelector(resource="requests.cpu"))
    env = [m.EnvVar(name=name, value_from=cpu_request) for name in _THREAD_COUNT_VARIABLES]
    mounts = [m.VolumeMount(name="scratch", mount_path="/tmp")]
    if stage.get_model_revision:
        env.append(m.EnvVar(name="HF_HUB_CACHE", value="/weights"))
        env.append(m.EnvVar(name=COMMITS_VARIABLE, value="{{workflow.parameters.model_commits}}"))
    if is_gpu_stage:
        env.append(m.EnvVar(name="TORCHINDUCTOR_CACHE_DIR", value="/weights/.torchinductor"))
    if stage.get_model_revision or is_gpu_stage:
        mounts.append(m.VolumeMount(name="weights", mount_path="/weights"))
    return Container(
        name=stage.name,
        inputs=[
            Parameter(name="segments"),
            Parameter(name="memory_gb", value=str(resources.memory_gb)),
            Parameter(name="max_memory_gb", value=str(_MAX_RETRY_MEMORY_GB)),
        ],
        image=f"localhost/splatlabel/{stage.name}:{version('splatlabel')}",
        image_pull_policy="IfNotPresent",
        command=["python", "-m", f"splatlabel.stages.{stage.name}"],
        args=[
            "{{workflow.parameters.source}}",
            "--out={{workflow.parameters.out}}",
            "--recipe={{workflow.parameters.recipe}}",
            f"--batch={_SEGMENTS_PARAMETER}",
            f"--device={'cuda' if is_gpu_stage else 'cpu'}",
            *([_CATALOG_ARGUMENT] if stage.name == "publish" else []),
        ],
        env=list(env),
        env_from=[m.EnvFromSource(secret_ref=m.SecretEnvSource(name=f"{TEMPLATE_NAME}-s3"))],
        volume_mounts=mounts,
        resources=Resources(
            cpu_request=resources.cpus,
            memory_request=f"{resources.memory_gb}Gi",
            memory_limit=f"{resources.memory_gb}Gi",
            ephemeral_request=f"{resources.scratch_gb}Gi",
            gpus=1 if is_gpu_stage else None,
        ),
        node_selector={"nvidia.com/gpu.product": "NVIDIA-GeForce-RTX-5090"} if is_gpu_stage else None,
        tolerations=[m.Toleration(key="nvidia.com/gpu", operator="Exists", effect="NoSchedule")]
        if is_gpu_stage
        else None,
        synchronization=_build_semaphore("gpus") if is_gpu_stage else None,
        security_context=m.SecurityContext(
            allow_privilege_escalation=False,
            capabilities=m.Capabilities(drop=["ALL"]),
            read_only_root_filesystem=True,
        ),
        termination_message_policy="FallbackToLogsOnError",
        active_deadline_seconds=_DEADLINE_S,
        retry_strategy=_RETRY_STRATEGY,
        pod_spec_patch=_OOM_RETRY_PATCH,
    )


def _build_depends_expression(stage: Stage) -> str | None:
    """Return a condition on any result of the upstream tasks, since a failure may affect just one segment."""
    transitive_upstream = {name for direct in stage.upstream for name in get_ancestors(STAGES[direct])}
    task_results = ("Succeeded", "Failed", "Errored", "Skipped")
    conditions = [
        " || ".join(f"{name}.{result}" for result in task_results)
        for name in stage.upstream
        if name not in transitive_upstream
    ]
    return " && ".join(f"({condition})" for condition in conditions) or None


def _build_batch_dag() -> DAG:
    """Return one batch's DAG. Its last task fails unless every segment is labelled or skipped."""
    # Without this limit every batch would start at once, and fill the store before the first label is done.
    dag = DAG(
        name="batch", inputs=[Parameter(name="segments")], fail_fast=False, synchronization=_build_semaphore("batches")
    )
    dag.tasks = [
        Task(
            name=name,
            template=name,
            arguments={"segments": _SEGMENTS_PARAMETER},
            depends=_build_depends_expression(stage),
            when="{{workflow.parameters.ingest}} == true" if name == "ingest" else None,
        )
        for name, stage in STAGES.items()
    ]
    return dag


def _build_fan_out_dag(name: str, template: str) -> DAG:
    batches = "{{workflow.parameters.batches}}"
    task = Task(name=template, template=template, with_param=batches, arguments={"segments": "{{item}}"})
    return DAG(name=name, fail_fast=False, tasks=[task])


TEMPLATE = WorkflowTemplate(
    name=TEMPLATE_NAME,
    entrypoint=ALL_STAGES_ENTRYPOINT,
    arguments=[
        m.Parameter(name="source", value="", description="URI of the scans; may be empty if `out` knows them"),
        m.Parameter(name="out", description="URI of the store"),
        m.Parameter(name="batches", description="JSON list with the comma-separated segment ids of each pod"),
        m.Parameter(name="recipe", value="", description="a preset and stage.key=value settings, joined by &"),
        m.Parameter(name="catalog", value="", description="URL of a catalog that `publish` registers the layers in"),
        m.Parameter(name="ingest", value="true", description="false for a corpus, which needs no ingest"),
        m.Parameter(name="model_commits", value="", description="model@revision=commit entries, joined by &"),
    ],
    templates=[
        _build_fan_out_dag(ALL_STAGES_ENTRYPOINT, "batch"),
        _build_batch_dag(),
        *map(_build_container, STAGES.values()),
        *(_build_fan_out_dag(get_stage_entrypoint(name), name) for name in STAGES),
    ],
    service_account_name=TEMPLATE_NAME,
    pod_spec_patch=_EXECUTOR_PATCH,
    security_context=m.PodSecurityContext(
        run_as_non_root=True,
        run_as_user=_USER_ID,
        run_as_group=_USER_ID,
        fs_group=_USER_ID,
        fs_group_change_policy="OnRootMismatch",
        seccomp_profile=m.SeccompProfile(type="RuntimeDefault"),
    ),
    volumes=[
        m.Volume(name="scratch", empty_dir=m.EmptyDirVolumeSource()),
        m.Volume(
            name="weights",
            persistent_volume_claim=m.PersistentVolumeClaimVolumeSource(claim_name=f"{TEMPLATE_NAME}-weights"),
        ),
    ],
    # Failed pods keep their logs for as long as their Workflow lives.
    pod_gc=m.PodGC(strategy="OnPodSuccess"),
    ttl_strategy=m.TTLStrategy(seconds_after_success=24 * 3600, seconds_after_failure=7 * 24 * 3600),
)
