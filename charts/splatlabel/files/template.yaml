apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  name: splatlabel
spec:
  entrypoint: label
  podSpecPatch: |
    initContainers:
    - name: init
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    containers:
    - name: wait
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  serviceAccountName: splatlabel
  templates:
  - name: label
    failFast: false
    dag:
      failFast: false
      tasks:
      - name: batch
        template: batch
        withParam: '{{workflow.parameters.batches}}'
        arguments:
          parameters:
          - name: segments
            value: '{{item}}'
  - name: batch
    failFast: false
    dag:
      failFast: false
      tasks:
      - name: ingest
        template: ingest
        when: '{{workflow.parameters.ingest}} == true'
        arguments:
          parameters:
          - name: segments
            value: '{{inputs.parameters.segments}}'
      - name: select
        depends: (ingest.Succeeded || ingest.Failed || ingest.Errored || ingest.Skipped)
        template: select
        arguments:
          parameters:
          - name: segments
            value: '{{inputs.parameters.segments}}'
      - name: depth
        depends: (select.Succeeded || select.Failed || select.Errored || select.Skipped)
        template: depth
        arguments:
          parameters:
          - name: segments
            value: '{{inputs.parameters.segments}}'
      - name: normals
        depends: (select.Succeeded || select.Failed || select.Errored || select.Skipped)
        template: normals
        arguments:
          parameters:
          - name: segments
            value: '{{inputs.parameters.segments}}'
      - name: fuse
        depends: (depth.Succeeded || depth.Failed || depth.Errored || depth.Skipped)
        template: fuse
        arguments:
          parameters:
          - name: segments
            value: '{{inputs.parameters.segments}}'
      - name: fit
        depends: (normals.Succeeded || normals.Failed || normals.Errored || normals.Skipped)
          && (fuse.Succeeded || fuse.Failed || fuse.Errored || fuse.Skipped)
        template: fit
        arguments:
          parameters:
          - name: segments
            value: '{{inputs.parameters.segments}}'
      - name: render
        depends: (fit.Succeeded || fit.Failed || fit.Errored || fit.Skipped)
        template: render
        arguments:
          parameters:
          - name: segments
            value: '{{inputs.parameters.segments}}'
      - name: evaluate
        depends: (render.Succeeded || render.Failed || render.Errored || render.Skipped)
        template: evaluate
        arguments:
          parameters:
          - name: segments
            value: '{{inputs.parameters.segments}}'
      - name: publish
        depends: (evaluate.Succeeded || evaluate.Failed || evaluate.Errored || evaluate.Skipped)
        template: publish
        arguments:
          parameters:
          - name: segments
            value: '{{inputs.parameters.segments}}'
    inputs:
      parameters:
      - name: segments
    synchronization:
      semaphores:
      - configMapKeyRef:
          name: splatlabel
          key: batches
  - name: ingest
    activeDeadlineSeconds: 3600
    podSpecPatch: |
      containers:
      - name: main
        resources:
          requests:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
          limits:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
    container:
      image: localhost/splatlabel/ingest:0.1.0
      imagePullPolicy: IfNotPresent
      terminationMessagePolicy: FallbackToLogsOnError
      args:
      - '{{workflow.parameters.source}}'
      - --out={{workflow.parameters.out}}
      - --recipe={{workflow.parameters.recipe}}
      - --batch={{inputs.parameters.segments}}
      - --device=cpu
      command:
      - python
      - -m
      - splatlabel.stages.ingest
      env:
      - name: OMP_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: NUMBA_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: OPENCV_FOR_THREADS_NUM
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      envFrom:
      - secretRef:
          name: splatlabel-s3
      volumeMounts:
      - name: scratch
        mountPath: /tmp
      resources:
        limits:
          memory: 4Gi
        requests:
          cpu: '4'
          ephemeral-storage: 16Gi
          memory: 4Gi
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop:
          - ALL
    inputs:
      parameters:
      - name: segments
      - name: memory_gb
        value: '4'
      - name: max_memory_gb
        value: '16'
    retryStrategy:
      expression: lastRetry.status == "Error" or lastRetry.exitCode not in ["1", "2"]
      limit: 12
      retryPolicy: Always
      backoff:
        cap: 5m
        duration: 10s
        factor: 2
  - name: select
    activeDeadlineSeconds: 3600
    podSpecPatch: |
      containers:
      - name: main
        resources:
          requests:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
          limits:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
    container:
      image: localhost/splatlabel/select:0.1.0
      imagePullPolicy: IfNotPresent
      terminationMessagePolicy: FallbackToLogsOnError
      args:
      - '{{workflow.parameters.source}}'
      - --out={{workflow.parameters.out}}
      - --recipe={{workflow.parameters.recipe}}
      - --batch={{inputs.parameters.segments}}
      - --device=cpu
      command:
      - python
      - -m
      - splatlabel.stages.select
      env:
      - name: OMP_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: NUMBA_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: OPENCV_FOR_THREADS_NUM
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      envFrom:
      - secretRef:
          name: splatlabel-s3
      volumeMounts:
      - name: scratch
        mountPath: /tmp
      resources:
        limits:
          memory: 4Gi
        requests:
          cpu: '4'
          ephemeral-storage: 4Gi
          memory: 4Gi
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop:
          - ALL
    inputs:
      parameters:
      - name: segments
      - name: memory_gb
        value: '4'
      - name: max_memory_gb
        value: '16'
    retryStrategy:
      expression: lastRetry.status == "Error" or lastRetry.exitCode not in ["1", "2"]
      limit: 12
      retryPolicy: Always
      backoff:
        cap: 5m
        duration: 10s
        factor: 2
  - name: depth
    activeDeadlineSeconds: 3600
    podSpecPatch: |
      containers:
      - name: main
        resources:
          requests:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
          limits:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
    container:
      image: localhost/splatlabel/depth:0.1.0
      imagePullPolicy: IfNotPresent
      terminationMessagePolicy: FallbackToLogsOnError
      args:
      - '{{workflow.parameters.source}}'
      - --out={{workflow.parameters.out}}
      - --recipe={{workflow.parameters.recipe}}
      - --batch={{inputs.parameters.segments}}
      - --device=cuda
      command:
      - python
      - -m
      - splatlabel.stages.depth
      env:
      - name: OMP_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: NUMBA_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: OPENCV_FOR_THREADS_NUM
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: HF_HUB_CACHE
        value: /weights
      - name: SPLATLABEL_MODEL_COMMITS
        value: '{{workflow.parameters.model_commits}}'
      - name: TORCHINDUCTOR_CACHE_DIR
        value: /weights/.torchinductor
      envFrom:
      - secretRef:
          name: splatlabel-s3
      volumeMounts:
      - name: scratch
        mountPath: /tmp
      - name: weights
        mountPath: /weights
      resources:
        limits:
          memory: 8Gi
          nvidia.com/gpu: '1'
        requests:
          cpu: '4'
          ephemeral-storage: 4Gi
          memory: 8Gi
          nvidia.com/gpu: '1'
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop:
          - ALL
    inputs:
      parameters:
      - name: segments
      - name: memory_gb
        value: '8'
      - name: max_memory_gb
        value: '16'
    nodeSelector:
      nvidia.com/gpu.product: NVIDIA-GeForce-RTX-5090
    retryStrategy:
      expression: lastRetry.status == "Error" or lastRetry.exitCode not in ["1", "2"]
      limit: 12
      retryPolicy: Always
      backoff:
        cap: 5m
        duration: 10s
        factor: 2
    synchronization:
      semaphores:
      - configMapKeyRef:
          name: splatlabel
          key: gpus
  - name: normals
    activeDeadlineSeconds: 3600
    podSpecPatch: |
      containers:
      - name: main
        resources:
          requests:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
          limits:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
    container:
      image: localhost/splatlabel/normals:0.1.0
      imagePullPolicy: IfNotPresent
      terminationMessagePolicy: FallbackToLogsOnError
      args:
      - '{{workflow.parameters.source}}'
      - --out={{workflow.parameters.out}}
      - --recipe={{workflow.parameters.recipe}}
      - --batch={{inputs.parameters.segments}}
      - --device=cuda
      command:
      - python
      - -m
      - splatlabel.stages.normals
      env:
      - name: OMP_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: NUMBA_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: OPENCV_FOR_THREADS_NUM
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: HF_HUB_CACHE
        value: /weights
      - name: SPLATLABEL_MODEL_COMMITS
        value: '{{workflow.parameters.model_commits}}'
      - name: TORCHINDUCTOR_CACHE_DIR
        value: /weights/.torchinductor
      envFrom:
      - secretRef:
          name: splatlabel-s3
      volumeMounts:
      - name: scratch
        mountPath: /tmp
      - name: weights
        mountPath: /weights
      resources:
        limits:
          memory: 8Gi
          nvidia.com/gpu: '1'
        requests:
          cpu: '4'
          ephemeral-storage: 4Gi
          memory: 8Gi
          nvidia.com/gpu: '1'
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop:
          - ALL
    inputs:
      parameters:
      - name: segments
      - name: memory_gb
        value: '8'
      - name: max_memory_gb
        value: '16'
    nodeSelector:
      nvidia.com/gpu.product: NVIDIA-GeForce-RTX-5090
    retryStrategy:
      expression: lastRetry.status == "Error" or lastRetry.exitCode not in ["1", "2"]
      limit: 12
      retryPolicy: Always
      backoff:
        cap: 5m
        duration: 10s
        factor: 2
    synchronization:
      semaphores:
      - configMapKeyRef:
          name: splatlabel
          key: gpus
  - name: fuse
    activeDeadlineSeconds: 3600
    podSpecPatch: |
      containers:
      - name: main
        resources:
          requests:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
          limits:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
    container:
      image: localhost/splatlabel/fuse:0.1.0
      imagePullPolicy: IfNotPresent
      terminationMessagePolicy: FallbackToLogsOnError
      args:
      - '{{workflow.parameters.source}}'
      - --out={{workflow.parameters.out}}
      - --recipe={{workflow.parameters.recipe}}
      - --batch={{inputs.parameters.segments}}
      - --device=cpu
      command:
      - python
      - -m
      - splatlabel.stages.fuse
      env:
      - name: OMP_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: NUMBA_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: OPENCV_FOR_THREADS_NUM
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      envFrom:
      - secretRef:
          name: splatlabel-s3
      volumeMounts:
      - name: scratch
        mountPath: /tmp
      resources:
        limits:
          memory: 6Gi
        requests:
          cpu: '4'
          ephemeral-storage: 4Gi
          memory: 6Gi
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop:
          - ALL
    inputs:
      parameters:
      - name: segments
      - name: memory_gb
        value: '6'
      - name: max_memory_gb
        value: '16'
    retryStrategy:
      expression: lastRetry.status == "Error" or lastRetry.exitCode not in ["1", "2"]
      limit: 12
      retryPolicy: Always
      backoff:
        cap: 5m
        duration: 10s
        factor: 2
  - name: fit
    activeDeadlineSeconds: 3600
    podSpecPatch: |
      containers:
      - name: main
        resources:
          requests:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
          limits:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
    container:
      image: localhost/splatlabel/fit:0.1.0
      imagePullPolicy: IfNotPresent
      terminationMessagePolicy: FallbackToLogsOnError
      args:
      - '{{workflow.parameters.source}}'
      - --out={{workflow.parameters.out}}
      - --recipe={{workflow.parameters.recipe}}
      - --batch={{inputs.parameters.segments}}
      - --device=cuda
      command:
      - python
      - -m
      - splatlabel.stages.fit
      env:
      - name: OMP_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: NUMBA_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: OPENCV_FOR_THREADS_NUM
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: TORCHINDUCTOR_CACHE_DIR
        value: /weights/.torchinductor
      envFrom:
      - secretRef:
          name: splatlabel-s3
      volumeMounts:
      - name: scratch
        mountPath: /tmp
      - name: weights
        mountPath: /weights
      resources:
        limits:
          memory: 8Gi
          nvidia.com/gpu: '1'
        requests:
          cpu: '4'
          ephemeral-storage: 4Gi
          memory: 8Gi
          nvidia.com/gpu: '1'
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop:
          - ALL
    inputs:
      parameters:
      - name: segments
      - name: memory_gb
        value: '8'
      - name: max_memory_gb
        value: '16'
    nodeSelector:
      nvidia.com/gpu.product: NVIDIA-GeForce-RTX-5090
    retryStrategy:
      expression: lastRetry.status == "Error" or lastRetry.exitCode not in ["1", "2"]
      limit: 12
      retryPolicy: Always
      backoff:
        cap: 5m
        duration: 10s
        factor: 2
    synchronization:
      semaphores:
      - configMapKeyRef:
          name: splatlabel
          key: gpus
  - name: render
    activeDeadlineSeconds: 3600
    podSpecPatch: |
      containers:
      - name: main
        resources:
          requests:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
          limits:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
    tolerations:
    - effect: NoSchedule
      key: nvidia.com/gpu
      operator: Exists
    container:
      image: localhost/splatlabel/render:0.1.0
      imagePullPolicy: IfNotPresent
      terminationMessagePolicy: FallbackToLogsOnError
      args:
      - '{{workflow.parameters.source}}'
      - --out={{workflow.parameters.out}}
      - --recipe={{workflow.parameters.recipe}}
      - --batch={{inputs.parameters.segments}}
      - --device=cuda
      command:
      - python
      - -m
      - splatlabel.stages.render
      env:
      - name: OMP_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: NUMBA_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: OPENCV_FOR_THREADS_NUM
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: TORCHINDUCTOR_CACHE_DIR
        value: /weights/.torchinductor
      envFrom:
      - secretRef:
          name: splatlabel-s3
      volumeMounts:
      - name: scratch
        mountPath: /tmp
      - name: weights
        mountPath: /weights
      resources:
        limits:
          memory: 6Gi
          nvidia.com/gpu: '1'
        requests:
          cpu: '4'
          ephemeral-storage: 4Gi
          memory: 6Gi
          nvidia.com/gpu: '1'
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop:
          - ALL
    inputs:
      parameters:
      - name: segments
      - name: memory_gb
        value: '6'
      - name: max_memory_gb
        value: '16'
    nodeSelector:
      nvidia.com/gpu.product: NVIDIA-GeForce-RTX-5090
    retryStrategy:
      expression: lastRetry.status == "Error" or lastRetry.exitCode not in ["1", "2"]
      limit: 12
      retryPolicy: Always
      backoff:
        cap: 5m
        duration: 10s
        factor: 2
    synchronization:
      semaphores:
      - configMapKeyRef:
          name: splatlabel
          key: gpus
  - name: evaluate
    activeDeadlineSeconds: 3600
    podSpecPatch: |
      containers:
      - name: main
        resources:
          requests:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
          limits:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
    container:
      image: localhost/splatlabel/evaluate:0.1.0
      imagePullPolicy: IfNotPresent
      terminationMessagePolicy: FallbackToLogsOnError
      args:
      - '{{workflow.parameters.source}}'
      - --out={{workflow.parameters.out}}
      - --recipe={{workflow.parameters.recipe}}
      - --batch={{inputs.parameters.segments}}
      - --device=cpu
      command:
      - python
      - -m
      - splatlabel.stages.evaluate
      env:
      - name: OMP_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: NUMBA_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: OPENCV_FOR_THREADS_NUM
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      envFrom:
      - secretRef:
          name: splatlabel-s3
      volumeMounts:
      - name: scratch
        mountPath: /tmp
      resources:
        limits:
          memory: 6Gi
        requests:
          cpu: '4'
          ephemeral-storage: 4Gi
          memory: 6Gi
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop:
          - ALL
    inputs:
      parameters:
      - name: segments
      - name: memory_gb
        value: '6'
      - name: max_memory_gb
        value: '16'
    retryStrategy:
      expression: lastRetry.status == "Error" or lastRetry.exitCode not in ["1", "2"]
      limit: 12
      retryPolicy: Always
      backoff:
        cap: 5m
        duration: 10s
        factor: 2
  - name: publish
    activeDeadlineSeconds: 3600
    podSpecPatch: |
      containers:
      - name: main
        resources:
          requests:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
          limits:
            memory: "{{=max(asInt(inputs.parameters.memory_gb), min(asInt(inputs.parameters.max_memory_gb), asInt(inputs.parameters.memory_gb) * min(asInt(retries) + 1, 3)))}}Gi"
    container:
      image: localhost/splatlabel/publish:0.1.0
      imagePullPolicy: IfNotPresent
      terminationMessagePolicy: FallbackToLogsOnError
      args:
      - '{{workflow.parameters.source}}'
      - --out={{workflow.parameters.out}}
      - --recipe={{workflow.parameters.recipe}}
      - --batch={{inputs.parameters.segments}}
      - --device=cpu
      - --catalog={{workflow.parameters.catalog}}
      command:
      - python
      - -m
      - splatlabel.stages.publish
      env:
      - name: OMP_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: NUMBA_NUM_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: OPENCV_FOR_THREADS_NUM
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      envFrom:
      - secretRef:
          name: splatlabel-s3
      volumeMounts:
      - name: scratch
        mountPath: /tmp
      resources:
        limits:
          memory: 4Gi
        requests:
          cpu: '2'
          ephemeral-storage: 12Gi
          memory: 4Gi
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop:
          - ALL
    inputs:
      parameters:
      - name: segments
      - name: memory_gb
        value: '4'
      - name: max_memory_gb
        value: '16'
    retryStrategy:
      expression: lastRetry.status == "Error" or lastRetry.exitCode not in ["1", "2"]
      limit: 12
      retryPolicy: Always
      backoff:
        cap: 5m
        duration: 10s
        factor: 2
  - name: only-ingest
    failFast: false
    dag:
      failFast: false
      tasks:
      - name: ingest
        template: ingest
        withParam: '{{workflow.parameters.batches}}'
        arguments:
          parameters:
          - name: segments
            value: '{{item}}'
  - name: only-select
    failFast: false
    dag:
      failFast: false
      tasks:
      - name: select
        template: select
        withParam: '{{workflow.parameters.batches}}'
        arguments:
          parameters:
          - name: segments
            value: '{{item}}'
  - name: only-depth
    failFast: false
    dag:
      failFast: false
      tasks:
      - name: depth
        template: depth
        withParam: '{{workflow.parameters.batches}}'
        arguments:
          parameters:
          - name: segments
            value: '{{item}}'
  - name: only-normals
    failFast: false
    dag:
      failFast: false
      tasks:
      - name: normals
        template: normals
        withParam: '{{workflow.parameters.batches}}'
        arguments:
          parameters:
          - name: segments
            value: '{{item}}'
  - name: only-fuse
    failFast: false
    dag:
      failFast: false
      tasks:
      - name: fuse
        template: fuse
        withParam: '{{workflow.parameters.batches}}'
        arguments:
          parameters:
          - name: segments
            value: '{{item}}'
  - name: only-fit
    failFast: false
    dag:
      failFast: false
      tasks:
      - name: fit
        template: fit
        withParam: '{{workflow.parameters.batches}}'
        arguments:
          parameters:
          - name: segments
            value: '{{item}}'
  - name: only-render
    failFast: false
    dag:
      failFast: false
      tasks:
      - name: render
        template: render
        withParam: '{{workflow.parameters.batches}}'
        arguments:
          parameters:
          - name: segments
            value: '{{item}}'
  - name: only-evaluate
    failFast: false
    dag:
      failFast: false
      tasks:
      - name: evaluate
        template: evaluate
        withParam: '{{workflow.parameters.batches}}'
        arguments:
          parameters:
          - name: segments
            value: '{{item}}'
  - name: only-publish
    failFast: false
    dag:
      failFast: false
      tasks:
      - name: publish
        template: publish
        withParam: '{{workflow.parameters.batches}}'
        arguments:
          parameters:
          - name: segments
            value: '{{item}}'
  volumes:
  - name: scratch
    emptyDir: {}
  - name: weights
    persistentVolumeClaim:
      claimName: splatlabel-weights
  arguments:
    parameters:
    - name: source
      description: URI of the scans; may be empty if `out` knows them
      value: ''
    - name: out
      description: URI of the store
    - name: batches
      description: JSON list with the comma-separated segment ids of each pod
    - name: recipe
      description: a preset and stage.key=value settings, joined by &
      value: ''
    - name: catalog
      description: URL of a catalog that `publish` registers the layers in
      value: ''
    - name: ingest
      description: false for a corpus, which needs no ingest
      value: 'true'
    - name: model_commits
      description: model@revision=commit entries, joined by &
      value: ''
  podGC:
    strategy: OnPodSuccess
  securityContext:
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    runAsGroup: 10001
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile:
      type: RuntimeDefault
  ttlStrategy:
    secondsAfterFailure: 604800
    secondsAfterSuccess: 86400
