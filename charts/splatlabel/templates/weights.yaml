{{- if not .Values.weights.volume }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "splatlabel.metadata" (list . (printf "%s-weights" .Values.name)) | nindent 2 }}
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.weights.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.weights.size }}
{{- end }}
