{{- if .Values.monitoring.dashboard -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "vllm-supervisor.name" . }}-dashboard
  labels:
    # Grafana's sidecar loads the ConfigMaps that have this label.
    grafana_dashboard: "1"
data:
  vllm-supervisor.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
