{{- if not (include "vllm-supervisor.isGroup" .) -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "vllm-supervisor.name" . }}
spec:
  maxUnavailable: 1
  # A pod on a broken GPU must not keep its node from being drained.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "vllm-supervisor.label" . | nindent 6 }}
{{- end }}
