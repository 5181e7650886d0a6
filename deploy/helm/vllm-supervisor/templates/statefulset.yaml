{{- if not (include "vllm-supervisor.isGroup" .) -}}
# This is a StatefulSet, so that each replica keeps its own history, incidents and caches.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "vllm-supervisor.name" . }}
spec:
  serviceName: {{ include "vllm-supervisor.name" . }}
  {{- if not .Values.autoscaled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "vllm-supervisor.label" . | nindent 6 }}
  template:
    {{- include "vllm-supervisor.pod" (list . "") | nindent 4 }}
  volumeClaimTemplates:
    {{- range $name := list "state" "cache" }}
    {{- $volume := get $.Values.storage $name }}
    {{- if not $volume.existingClaim }}
    - metadata: {name: {{ $name }}}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $volume.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $volume.size }}}
    {{- end }}
    {{- end }}
{{- end }}
