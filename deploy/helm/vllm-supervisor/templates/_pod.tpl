{{/* A pod template. It takes the chart's context, and the pod's role in a group or "". */}}
{{- define "vllm-supervisor.pod" -}}
{{- $role := index . 1 }}
{{- with index . 0 }}
{{- $adminPort := include "vllm-supervisor.adminPort" . }}
{{- $hasOwnFolder := and $role .Values.storage.state.folderPerPod }}
{{- $isSglang := eq .Values.engine "sglang" }}
{{- $rolls := or $role (eq .Values.onConfigChange "roll") -}}
metadata:
  labels:
    {{- include "vllm-supervisor.label" . | nindent 4 }}
    {{- with $role }}
    role: {{ . }}
    {{- end }}
    {{- with .Values.podLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- if or $rolls .Values.podAnnotations }}
  annotations:
    {{- if $rolls }}
    # Helm changes this value with the ConfigMap, so that the pods are replaced.
    checksum/config: {{ include "vllm-supervisor.configFiles" . | sha256sum | quote }}
    {{- end }}
    {{- with .Values.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- end }}
spec:
  # This leaves time for preStop, drain-timeout and stop-timeout.
  terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
  # A Service named vllm would inject VLLM_PORT, which vLLM would read as a setting.
  enableServiceLinks: false
  {{- if not $role }}
  automountServiceAccountToken: false
  {{- end }}
  {{- with .Values.podSecurityContext }}
  securityContext:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $field, $value := pick .Values "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "runtimeClassName" "serviceAccountName" "tolerations" "topologySpreadConstraints" }}
  {{- if $value }}
  {{- dict $field $value | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  containers:
    - name: vllm
      image: {{ list .Values.image.repository .Values.image.tag | compact | join ":" | quote }}
      {{- with .Values.image.pullPolicy }}
      imagePullPolicy: {{ . }}
      {{- end }}
      {{- if $isSglang }}
      {{- if get (.Values.vllmConfig | default dict) "model" }}
      {{- fail "Take model out of vllmConfig. SGLang needs it on the command line, so set the value `model`." }}
      {{- end }}
      command: [vllm-supervisor, run, "--", sglang, serve]
      {{- end }}
      args:
        {{- if not (get (.Values.vllmConfig | default dict) "model") }}
        - {{ required "Set model, or vllmConfig.model." .Values.model | quote }}
        {{- end }}
        - "--port"
        - {{ int .Values.port | quote }}
        {{- if $isSglang }}
        - "--host=0.0.0.0"
        {{- end }}
        {{- if .Values.vllmConfig }}
        - "--config"
        - "/etc/vllm-supervisor/vllm.yaml"
        {{- end }}
        {{- if and .Values.vllmConfig (has "--config" .Values.args) }}
        {{- fail "Take --config out of args, or vllmConfig out of the values. vLLM reads only one such file." }}
        {{- end }}
        {{- range .Values.args }}
        {{- if regexMatch "^--(port|supervisor-(listen|config|state-dir))(=|$)" (toString .) }}
        {{- fail (printf "Take %s out of args. The probes and the mounts depend on it, so the chart sets it. For another port, set the value `port`." .) }}
        {{- end }}
        {{- /* `quote` alone would write a large number as 1.048576e+06. */}}
        - {{ kindIs "string" . | ternary . (toJson .) | quote }}
        {{- end }}
        {{- if $role }}
        - "--nnodes=$(LWS_GROUP_SIZE)"
        - "--node-rank=$(LWS_WORKER_INDEX)"
        - {{ $isSglang | ternary "--dist-init-addr=$(LWS_LEADER_ADDRESS):29501" "--master-addr=$(LWS_LEADER_ADDRESS)" | quote }}
        {{- end }}
        {{- if and (eq $role "worker") (not $isSglang) }}
        - "--headless"
        {{- end }}
      env:
        - {name: VLLM_SUPERVISOR_CONFIG, value: /etc/vllm-supervisor/supervisor.yaml}
        {{- /* These are variables, so that a change replaces the pods and needs no reload. */}}
        {{- if include "vllm-supervisor.hasProxy" . }}
        - {name: VLLM_SUPERVISOR_PROXY, value: "on"}
        {{- end }}
        {{- if and (include "vllm-supervisor.hasFailover" .) (not (hasKey (.Values.settings | default dict) "failover")) }}
        - name: VLLM_SUPERVISOR_FAILOVER
          value: http://{{ include "vllm-supervisor.name" . }}-replicas.{{ .Release.Namespace }}.svc:{{ int .Values.port }}
        {{- end }}
        {{- if and $role .Values.restartTogether }}
        - name: VLLM_SUPERVISOR_GROUP_SECRET
          valueFrom:
            secretKeyRef: {name: {{ .Values.secret | default "vllm-supervisor" | quote }}, key: VLLM_SUPERVISOR_GROUP_SECRET}
        {{- end }}
        {{- if $hasOwnFolder }}
        - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        {{- end }}
        {{- with .Values.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      # This Secret may hold HF_TOKEN, VLLM_API_KEY and VLLM_SUPERVISOR_WEBHOOK.
      envFrom:
        {{- /* A mistyped name must not start a server without its API key. */}}
        - secretRef: {name: {{ .Values.secret | default "vllm-supervisor" | quote }}, optional: {{ not .Values.secret }}}
      ports:
        {{- if ne $role "worker" }}
        - {name: http, containerPort: {{ int .Values.port }}}
        {{- end }}
        - {name: supervisor, containerPort: {{ $adminPort }}}
      # Only the readiness probe checks the engine. The other two check the supervisor, so the
      # kubelet never kills the container during a long load or a restart of the engine.
      startupProbe:
        httpGet: {path: /livez, port: supervisor}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 60
      livenessProbe:
        httpGet: {path: /livez, port: supervisor}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        {{- if .Values.readinessPath }}
        httpGet: {path: {{ .Values.readinessPath }}, port: supervisor}
        {{- else if or (eq $role "worker") (include "vllm-supervisor.exitsAtFault" .) (gt (int .Values.replicas) 1) }}
        httpGet: {path: /readyz, port: supervisor}
        {{- else }}
        # This keeps the only replica in its Service while the proxy holds requests. With several
        # replicas, use /readyz, so that new requests go to one that serves.
        httpGet: {path: /accepting, port: supervisor}
        {{- end }}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 2
      lifecycle:
        {{- if eq $role "worker" }}
        # The leader needs its workers until it has drained. A group is replaced only when all
        # its pods are gone, so the wait ends as soon as the leader's supervisor has exited.
        preStop:
          exec:
            command:
              - timeout
              - {{ sub .Values.terminationGracePeriodSeconds 25 | quote }}
              - sh
              - -c
              - >-
                while vllm-supervisor status --supervisor-listen "$LWS_LEADER_ADDRESS:{{ $adminPort }}";
                do sleep 1; done >/dev/null
        {{- else }}
        # Requests keep arriving until every load balancer knows that the pod is terminating.
        preStop:
          exec: {command: [sleep, "5"]}
        {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      {{- range $field, $value := pick .Values "resources" "securityContext" }}
      {{- if $value }}
      {{- dict $field $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      volumeMounts:
        # With a subPath, the pod would never see a change to the ConfigMap.
        - {name: config, mountPath: /etc/vllm-supervisor, readOnly: true}
        - {name: state, mountPath: /var/lib/vllm-supervisor{{ if $hasOwnFolder }}, subPathExpr: "$(POD_NAMESPACE)/$(POD_NAME)"{{ end }}}
        - {name: cache, mountPath: /root/.cache}
        - {name: shm, mountPath: /dev/shm}
        {{- with .Values.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: config
      configMap: {name: {{ include "vllm-supervisor.name" . }}}
    {{- if $role }}
    # The pods are recreated after a fault, so their state and the model are kept on the node.
    - name: state
      hostPath: {path: {{ .Values.storage.state.hostPath | quote }}, type: DirectoryOrCreate}
    {{- end }}
    {{- if .Values.storage.cache.existingClaim }}
    - name: cache
      persistentVolumeClaim: {claimName: {{ .Values.storage.cache.existingClaim | quote }}}
    {{- else if $role }}
    - name: cache
      hostPath: {path: {{ .Values.storage.cache.hostPath | quote }}, type: DirectoryOrCreate}
    {{- end }}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ .Values.storage.sharedMemory }}}
    {{- with .Values.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
