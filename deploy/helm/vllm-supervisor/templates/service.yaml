apiVersion: v1
kind: Service
metadata:
  name: {{ include "vllm-supervisor.serviceName" . }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- if ne .Values.service.type "ClusterIP" }}
  type: {{ .Values.service.type }}
  {{- end }}
  selector:
    {{- include "vllm-supervisor.label" . | nindent 4 }}
    {{- if include "vllm-supervisor.isGroup" . }}
    role: leader
    {{- end }}
  ports:
    - {name: http, port: {{ int .Values.port }}, targetPort: http}
