{{- $submitter := printf "%s-submitter" .Values.name -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "splatlabel.metadata" (list . .Values.name) | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
---
# All that Argo's executor needs. The stages themselves never call Kubernetes.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "splatlabel.metadata" (list . .Values.name) | nindent 2 }}
rules:
  - apiGroups: [argoproj.io]
    resources: [workflowtaskresults]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "splatlabel.metadata" (list . .Values.name) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Values.name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Values.name | quote }}, namespace: {{ .Release.Namespace | quote }}}
---
# For `splatlabel submit`, and to watch. An Argo Server refuses a permission that is limited to the one template.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "splatlabel.metadata" (list . $submitter) | nindent 2 }}
rules:
  - apiGroups: [argoproj.io]
    resources: [workflows]
    verbs: [create, get, list, watch]
  - apiGroups: [argoproj.io]
    resources: [workflowtemplates]
    verbs: [get]
{{- with .Values.submitters }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "splatlabel.metadata" (list $ $submitter) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $submitter | quote }}}
subjects: {{ toJson . }}
{{- end }}
