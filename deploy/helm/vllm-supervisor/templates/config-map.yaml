# docs/settings.md lists the keys of supervisor.yaml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "vllm-supervisor.name" . }}
data:
  {{- include "vllm-supervisor.configFiles" . | nindent 2 }}
