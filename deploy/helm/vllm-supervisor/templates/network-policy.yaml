{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "vllm-supervisor.name" . }}
spec:
  podSelector:
    matchLabels:
      {{- include "vllm-supervisor.label" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Replicas pass requests to each other, and the nodes of a group use ports that vLLM chooses.
    - from:
        - podSelector:
            matchLabels:
              {{- include "vllm-supervisor.label" . | nindent 14 }}
    - ports:
        - port: {{ int .Values.port }}
      {{- with .Values.networkPolicy.apiFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- /* A rule with no peers would admit everyone, so it is left out. */}}
    {{- with .Values.networkPolicy.adminFrom }}
    - ports:
        - port: {{ include "vllm-supervisor.adminPort" $ }}
        {{- if and $.Values.monitoring.podMonitor $.Values.networkPolicy.apiFrom }}
        # Prometheus also scrapes vLLM.
        - port: {{ int $.Values.port }}
        {{- end }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- with .Values.networkPolicy.extraIngress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
