{{- if include "vllm-supervisor.isGroup" . -}}
{{- if .Values.restartTogether -}}
# Runs one model on several nodes. After a fault the supervisors restart the engine together. The
# controller recreates the whole group only if a supervisor exits or a pod is lost.
{{- else -}}
# Runs one model on several nodes. After a fault the supervisor exits, and the controller recreates
# the whole group. If the diagnosis advises new flags, both lists of arguments need them.
{{- end }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ include "vllm-supervisor.name" . }}
spec:
  replicas: {{ int .Values.replicas }}
  leaderWorkerTemplate:
    size: {{ int .Values.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "vllm-supervisor.pod" (list . "leader") | nindent 6 }}
    workerTemplate:
      {{- include "vllm-supervisor.pod" (list . "worker") | nindent 6 }}
{{- end }}
