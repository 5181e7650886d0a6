{{- define "vllm-supervisor.name" -}}
{{- $name := .Values.nameOverride | default .Release.Name }}
{{- /* Kubernetes adds a hash to the name for a label, and a group adds its number too. */}}
{{- $longest := include "vllm-supervisor.isGroup" . | empty | ternary 52 48 }}
{{- if or (gt (len $name) $longest) (not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" $name)) }}
{{- fail (printf "%s cannot name a Service and its pods. Set nameOverride to a name that begins with a letter, has no dot, and has at most %d characters." $name $longest) }}
{{- end }}
{{- $name }}
{{- end }}

{{/*
The one label that selects a release's pods. A StatefulSet's selector cannot change, so a second
label would keep the chart from being applied over the plain manifests of an earlier version.
*/}}
{{- define "vllm-supervisor.label" -}}
app.kubernetes.io/name: {{ include "vllm-supervisor.name" . }}
{{- end }}

{{- define "vllm-supervisor.adminPort" -}}
{{ add .Values.port 1000 }}
{{- end }}

{{/* This and the next three give an empty text for "no". */}}
{{- define "vllm-supervisor.isGroup" -}}
{{ if gt (int .Values.nodes) 1 }}yes{{ end }}
{{- end }}

{{- define "vllm-supervisor.exitsAtFault" -}}
{{ if not .Values.restartTogether }}{{ include "vllm-supervisor.isGroup" . }}{{ end }}
{{- end }}

{{/* The proxy of a supervisor that exits after a fault could hold no request. */}}
{{- define "vllm-supervisor.hasProxy" -}}
{{ if and .Values.proxy (not (include "vllm-supervisor.exitsAtFault" .)) }}yes{{ end }}
{{- end }}

{{- define "vllm-supervisor.hasFailover" -}}
{{ if and .Values.failover (gt (int .Values.replicas) 1) (not (include "vllm-supervisor.isGroup" .)) }}{{ include "vllm-supervisor.hasProxy" . }}{{ end }}
{{- end }}

{{/* LeaderWorkerSet makes a headless Service with the name of the group. */}}
{{- define "vllm-supervisor.serviceName" -}}
{{ include "vllm-supervisor.name" . }}{{ if include "vllm-supervisor.isGroup" . }}-api{{ end }}
{{- end }}

{{- define "vllm-supervisor.configFiles" -}}
{{- $settings := dict "version" 1 }}
{{- $standby := get (.Values.settings | default dict) "standby" | toString | lower }}
{{- if and (has $standby (list "awake" "asleep")) (or (not .Values.proxy) (include "vllm-supervisor.isGroup" .)) }}
{{- fail "settings.standby needs the proxy, and one node." }}
{{- end }}
{{- range $name, $value := .Values.settings }}
{{- /* Helm reads `standby: off` as false, which only a switch would accept. */}}
{{- $_ := set $settings $name (kindIs "bool" $value | ternary (eq (toString $value) "true" | ternary "on" "off") $value) }}
{{- end -}}
supervisor.yaml: |
  {{- toYaml $settings | nindent 2 }}
{{- with .Values.vllmConfig }}
vllm.yaml: |
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
