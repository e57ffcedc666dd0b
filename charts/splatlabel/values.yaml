# Name of the WorkflowTemplate and its objects. `splatlabel submit --template` takes it.
name: splatlabel

image:
  # Where `make push` put the images. A stage's is <repository>/<stage>:<tag>.
  repository: localhost/splatlabel
  # Empty is the chart's appVersion, with "-cpu" added if gpu.enabled is false.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

s3:
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Each of its keys, such as HF_TOKEN, becomes a variable.
  # Empty if the service account itself has access.
  secretName: splatlabel-s3
  # For storage other than AWS's.
  endpoint: ""
  region: ""

# Across all Workflows.
limits:
  gpus: 4
  # Batches between their first stage and their last. Three for each GPU keep the GPUs busy.
  batches: 12

retries:
  # A first retry gets twice its stage's memory and a later one three times, up to this. It must fit on a node: a pod
  # that fits none stays pending, and keeps its share of `limits`. It never lowers a stage's own memory.
  maxMemoryGb: 16
  # The number of nodes that can run a GPU stage. Above 1, each retry moves to a node on which its batch has not failed,
  # so there are at most gpuNodeCount - 1 retries. If it is too large, the last ones stay pending.
  gpuNodeCount: 1

argo:
  # Whether the controller has `initlessPod` enabled, and so adds the container `supervisor` instead of `init` and `wait`.
  initlessPods: false

gpu:
  # False runs the four GPU stages on CPUs, scheduled by the `cpu` values.
  enabled: true
  # Empty selects the RTX 5090. Anything else replaces that.
  nodeSelector: {}
  # Besides the toleration of the nvidia.com/gpu taint.
  tolerations: []
  runtimeClassName: ""

cpu:
  nodeSelector: {}
  tolerations: []

# By stage: image, cpus, memoryGb, scratchGb, deadlineSeconds. For example, fit: {memoryGb: 16}
stages: {}

# The first pod that needs a network downloads it here. GPU pods also share torch.compile's cache in it.
weights:
  # Of the ReadWriteMany claim that the chart makes.
  storageClassName: ""
  size: 10Gi
  # A volume to use instead, such as {persistentVolumeClaim: {claimName: models}} or {nfs: {...}}.
  volume: {}

# Claims that every pod mounts, for sources and results outside S3. For example, [{claimName: scans, path: /data}]
sharedFolders: []

# `splatlabel serve`, as the Service <name>-catalog on port 51234. It asks for no password.
serve:
  # The store, as given to `submit --out`. Empty runs no catalog.
  out: ""
  # For the layers that it downloads, besides every scan's scores.
  cacheGb: 20
  # Half of it is for the index, at 0.4 MB a layer. 5,000 scans' scores need 4.
  memoryGb: 6
  intervalSeconds: 30
  # Who may connect besides this namespace's pods, as peers of a NetworkPolicy.
  # For example, [{namespaceSelector: {matchLabels: {team: training}}}]
  allowFrom: []

serviceAccount:
  annotations: {}

# Who may submit. For example, [{kind: Group, name: labelling}]
submitters: []
