{{- if .Values.monitoring.rules -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "vllm-supervisor.name" . }}
  {{- with .Values.monitoring.labels }}
  labels:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- .Files.Get "files/rules.yml" | trim | nindent 2 }}
{{- end }}
