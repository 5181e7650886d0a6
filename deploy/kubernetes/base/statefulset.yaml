# Made by `make deploy-files` from the chart, with deploy/helm/values/plain.yaml.
# This is a StatefulSet, so that each replica keeps its own history, incidents and caches.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vllm-supervisor
spec:
  serviceName: vllm-supervisor
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: vllm-supervisor
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vllm-supervisor
    spec:
      # This leaves time for preStop, drain-timeout and stop-timeout.
      terminationGracePeriodSeconds: 75
      # A Service named vllm would inject VLLM_PORT, which vLLM would read as a setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: vllm
          image: "vllm-supervisor"
          args:
            - "Qwen/Qwen3-0.6B"
            - "--port"
            - "8000"
          env:
            - {name: VLLM_SUPERVISOR_CONFIG, value: /etc/vllm-supervisor/supervisor.yaml}
          # This Secret may hold HF_TOKEN, VLLM_API_KEY and VLLM_SUPERVISOR_WEBHOOK.
          envFrom:
            - secretRef: {name: "vllm-supervisor", optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: supervisor, containerPort: 9000}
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
            httpGet: {path: /readyz, port: supervisor}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          lifecycle:
            # Requests keep arriving until every load balancer knows that the pod is terminating.
            preStop:
              exec: {command: [sleep, "5"]}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              nvidia.com/gpu: 1
            requests:
              cpu: "2"
              memory: 16Gi
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            # With a subPath, the pod would never see a change to the ConfigMap.
            - {name: config, mountPath: /etc/vllm-supervisor, readOnly: true}
            - {name: state, mountPath: /var/lib/vllm-supervisor}
            - {name: cache, mountPath: /root/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: vllm-supervisor}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
