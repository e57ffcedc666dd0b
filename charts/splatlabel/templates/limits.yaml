# Argo's semaphores. An upgrade changes them for running Workflows too.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "splatlabel.metadata" (list . .Values.name) | nindent 2 }}
data:
  gpus: {{ int .Values.limits.gpus | quote }}
  batches: {{ int .Values.limits.batches | quote }}
