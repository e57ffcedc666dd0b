{{- if (.Values.serve).out }}
{{- $serve := .Values.serve }}
{{- $name := printf "%s-catalog" .Values.name }}
{{- $selector := dict "app.kubernetes.io/component" "catalog" "app.kubernetes.io/instance" .Release.Name }}
{{- /* It has the image, credentials, mounts and restrictions of a `publish` pod. */}}
{{- $workflow := (include (print .Template.BasePath "/workflowtemplate.yaml") . | fromYaml).spec }}
{{- $publish := dict }}
{{- range $workflow.templates }}{{ if eq .name "publish" }}{{ $publish = . }}{{ end }}{{ end }}
{{- $volumes := list }}
{{- range $workflow.volumes }}{{ if ne .name "weights" }}{{ $volumes = append $volumes . }}{{ end }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "splatlabel.metadata" (list . $name) | nindent 2 }}
spec:
  # The catalog is in memory, so a client's request and its response must reach the same process.
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {{ toJson $selector }}}
  template:
    metadata: {labels: {{ toJson $selector }}}
    spec:
      {{- pick $workflow "serviceAccountName" "securityContext" "imagePullSecrets" | toYaml | nindent 6 }}
      {{- with pick $publish "nodeSelector" "tolerations" }}{{ toYaml . | nindent 6 }}{{ end }}
      automountServiceAccountToken: false
      volumes: {{ toJson $volumes }}
      containers:
        - name: serve
          {{- pick $publish.container "image" "imagePullPolicy" "env" "envFrom" "volumeMounts" "securityContext" | toYaml | nindent 10 }}
          command: [python, -m, splatlabel, serve]
          args:
            - {{ toJson $serve.out }}
            - --host=0.0.0.0
            - --port=51234
            - --cache-gb={{ int $serve.cacheGb }}
            - --interval={{ int $serve.intervalSeconds }}
          ports: [{name: grpc, containerPort: 51234}]
          readinessProbe: {tcpSocket: {port: grpc}, periodSeconds: 2}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 250m
              memory: {{ int $serve.memoryGb }}Gi
              ephemeral-storage: {{ add $serve.cacheGb 2 }}Gi
            limits:
              memory: {{ int $serve.memoryGb }}Gi
---
apiVersion: v1
kind: Service
metadata:
  {{- include "splatlabel.metadata" (list . $name) | nindent 2 }}
spec:
  type: ClusterIP
  selector: {{ toJson $selector }}
  ports: [{name: grpc, port: 51234, targetPort: grpc}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "splatlabel.metadata" (list . $name) | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ toJson $selector }}}
  policyTypes: [Ingress]
  ingress:
    - from: {{ prepend ($serve.allowFrom | default list) (dict "podSelector" dict) | toJson }}
      ports: [{port: 51234, protocol: TCP}]
{{- end }}
