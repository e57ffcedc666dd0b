{{- /* Hera's output is read as data, since Helm would evaluate Argo's template expressions. */ -}}
{{- $workflow := .Files.Get "files/template.yaml" | fromYaml }}
{{- $spec := $workflow.spec }}
{{- $_ := set $workflow "metadata" (include "splatlabel.metadata" (list . .Values.name) | fromYaml) }}
{{- $_ = set $spec "serviceAccountName" .Values.name }}

{{- /* A patch would create any container that it names and the pod lacks. */}}
{{- if (.Values.argo).initlessPods }}
  {{- $supervisor := set (first (fromYaml $spec.podSpecPatch).containers) "name" "supervisor" }}
  {{- $_ = set $spec "podSpecPatch" (toYaml (dict "containers" (list $supervisor))) }}
{{- end }}

{{- range .Values.image.pullSecrets }}
  {{- $_ = set $spec "imagePullSecrets" (append ($spec.imagePullSecrets | default list) (dict "name" .)) }}
{{- end }}

{{- $volumes := list }}
{{- range $spec.volumes }}
  {{- if eq .name "weights" }}
    {{- $claim := dict "persistentVolumeClaim" (dict "claimName" (printf "%s-weights" $.Values.name)) }}
    {{- $volumes = append $volumes (merge (dict "name" .name) ($.Values.weights.volume | default $claim)) }}
  {{- else }}
    {{- $volumes = append $volumes . }}
  {{- end }}
{{- end }}
{{- range $index, $directory := .Values.sharedFolders }}
  {{- $claim := dict "claimName" $directory.claimName }}
  {{- $volumes = append $volumes (dict "name" (printf "shared-%d" $index) "persistentVolumeClaim" $claim) }}
{{- end }}
{{- $_ = set $spec "volumes" $volumes }}

{{- range $spec.templates }}
  {{- range (.synchronization).semaphores }}
    {{- $_ = set .configMapKeyRef "name" $.Values.name }}
  {{- end }}
  {{- if .container }}
    {{- include "splatlabel.setScheduling" (list $ .) }}
    {{- include "splatlabel.setResources" (list $ .) }}
    {{- include "splatlabel.setImageAndStorage" (list $ .) }}
  {{- end }}
{{- end }}
{{ toYaml $workflow }}
