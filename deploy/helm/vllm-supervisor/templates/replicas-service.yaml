{{- if include "vllm-supervisor.hasFailover" . -}}
# Each supervisor finds the other replicas by this name.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "vllm-supervisor.name" . }}-replicas
spec:
  clusterIP: None
  # The supervisors check each other every 2 s. If the name followed readiness, cached DNS answers
  # would hide a replica for some time after it has recovered.
  publishNotReadyAddresses: true
  selector:
    {{- include "vllm-supervisor.label" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.port }}, targetPort: http}
{{- end }}
