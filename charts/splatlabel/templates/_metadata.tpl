{{- /* Takes the chart and an object's name. */ -}}
{{- define "splatlabel.metadata" -}}
{{- $chart := first . -}}
name: {{ last . | quote }}
namespace: {{ $chart.Release.Namespace | quote }}
labels:
  app.kubernetes.io/name: {{ $chart.Chart.Name }}
  app.kubernetes.io/instance: {{ $chart.Release.Name | quote }}
  app.kubernetes.io/version: {{ $chart.Chart.AppVersion | quote }}
{{- end }}
