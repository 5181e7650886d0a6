{{- if .Values.monitoring.podMonitor -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "vllm-supervisor.name" . }}
  {{- with .Values.monitoring.labels }}
  labels:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: {{ prepend .Values.monitoring.otherReleases (include "vllm-supervisor.name" .) | toJson }}
  # The dashboard pairs a supervisor with its engine by the label `server`.
  podMetricsEndpoints:
    - port: supervisor
      path: /metrics
      interval: 15s
      relabelings:
        - {sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name], separator: /, targetLabel: server}
        # Use the pod's name and not its IP address, so that alerts follow a pod that is recreated.
        - {sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name], separator: /, targetLabel: instance}
    - port: http
      path: /metrics
      interval: 15s
      relabelings:
        - {sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name], separator: /, targetLabel: server}
{{- end }}
