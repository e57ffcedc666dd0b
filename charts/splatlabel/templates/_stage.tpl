{{- /* Each of these takes the chart and one stage's template, and changes the template. */ -}}

{{- define "splatlabel.setScheduling" }}
  {{- $values := (first .).Values }}
  {{- $stage := last . }}
  {{- $resources := $stage.container.resources }}
  {{- $node := $values.cpu }}
  {{- if hasKey $resources.limits "nvidia.com/gpu" }}
    {{- if $values.gpu.enabled }}
      {{- $node = $values.gpu }}
      {{- /* Argo's anti-affinity is a hard constraint, so a retry for which no node remains would never be scheduled. */}}
      {{- $nodeCount := int (($values.retries).gpuNodeCount | default 1) }}
      {{- if gt $nodeCount 1 }}
        {{- $_ := set $stage.retryStrategy "affinity" (dict "nodeAntiAffinity" dict) }}
        {{- $_ = set $stage.retryStrategy "limit" (min (int $stage.retryStrategy.limit) (sub $nodeCount 1)) }}
      {{- end }}
      {{- with $node.runtimeClassName }}
        {{- $_ := set $stage "podSpecPatch" (printf "%sruntimeClassName: %q\n" $stage.podSpecPatch .) }}
      {{- end }}
    {{- else }}
      {{- range list $resources.limits $resources.requests }}{{ $_ := unset . "nvidia.com/gpu" }}{{ end }}
      {{- range list "nodeSelector" "tolerations" "synchronization" }}{{ $_ := unset $stage . }}{{ end }}
      {{- $_ := set $stage.container "args" (append (without $stage.container.args "--device=cuda") "--device=cpu") }}
    {{- end }}
  {{- end }}
  {{- with $node.nodeSelector }}{{ $_ := set $stage "nodeSelector" . }}{{ end }}
  {{- with $node.tolerations }}{{ $_ := set $stage "tolerations" (concat ($stage.tolerations | default list) .) }}{{ end }}
{{- end }}

{{- define "splatlabel.setResources" }}
  {{- $stage := last . }}
  {{- $overrides := get (first .).Values.stages $stage.name | default dict }}
  {{- $requests := $stage.container.resources.requests }}
  {{- with $overrides.cpus }}{{ $_ := set $requests "cpu" (toString .) }}{{ end }}
  {{- with $overrides.scratchGb }}{{ $_ := set $requests "ephemeral-storage" (printf "%dGi" (int .)) }}{{ end }}
  {{- with $overrides.deadlineSeconds }}{{ $_ := set $stage "activeDeadlineSeconds" (int .) }}{{ end }}
  {{- with ((first .).Values.retries).maxMemoryGb }}
    {{- $gb := printf "%d" (int .) }}
    {{- range $stage.inputs.parameters }}{{ if eq .name "max_memory_gb" }}{{ $_ := set . "value" $gb }}{{ end }}{{ end }}
  {{- end }}
  {{- with $overrides.memoryGb }}
    {{- $gb := printf "%d" (int .) }}
    {{- range list $requests $stage.container.resources.limits }}{{ $_ := set . "memory" (printf "%sGi" $gb) }}{{ end }}
    {{- range $stage.inputs.parameters }}{{ if eq .name "memory_gb" }}{{ $_ := set . "value" $gb }}{{ end }}{{ end }}
  {{- end }}
{{- end }}

{{- define "splatlabel.setImageAndStorage" }}
  {{- $chart := first . }}
  {{- $values := $chart.Values }}
  {{- $name := (last .).name }}
  {{- $container := (last .).container }}
  {{- $tag := $values.image.tag | default (printf "%s%s" $chart.Chart.AppVersion (ternary "" "-cpu" $values.gpu.enabled)) }}
  {{- $image := dig $name "image" (printf "%s/%s:%s" $values.image.repository $name $tag) $values.stages }}
  {{- $_ := set $container "image" $image }}
  {{- $_ = set $container "imagePullPolicy" $values.image.pullPolicy }}
  {{- $_ = unset $container "envFrom" }}
  {{- with $values.s3.secretName }}{{ $_ = set $container "envFrom" (list (dict "secretRef" (dict "name" .))) }}{{ end }}
  {{- range $variable, $value := dict "AWS_ENDPOINT_URL" $values.s3.endpoint "AWS_DEFAULT_REGION" $values.s3.region }}
    {{- with $value }}{{ $_ = set $container "env" (append $container.env (dict "name" $variable "value" .)) }}{{ end }}
  {{- end }}
  {{- range $values.weights.volume }}
    {{- if .readOnly }}
      {{- range $container.env }}
        {{- if eq .name "TORCHINDUCTOR_CACHE_DIR" }}{{ $_ := set . "value" "/tmp/torchinductor" }}{{ end }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- range $index, $directory := $values.sharedFolders }}
    {{- $mount := dict "name" (printf "shared-%d" $index) "mountPath" $directory.path }}
    {{- $_ = set $container "volumeMounts" (append $container.volumeMounts $mount) }}
  {{- end }}
{{- end }}
