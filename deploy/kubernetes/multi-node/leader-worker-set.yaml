# Made by `make deploy-files` from the chart, with deploy/helm/values/multi-node.yaml.
# Runs one model on several nodes. After a fault the supervisor exits, and the controller recreates
# the whole group. If the diagnosis advises new flags, both lists of arguments need them.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: vllm-multi-node
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: vllm-multi-node
          role: leader
        annotations:
          # Helm changes this value with the ConfigMap, so that the pods are replaced.
          checksum/config: "628d0ed32580420493803ddde535b525d01cb3eb644db4721556c3d00d460e9a"
      spec:
        # This leaves time for preStop, drain-timeout and stop-timeout.
        terminationGracePeriodSeconds: 75
        # A Service named vllm would inject VLLM_PORT, which vLLM would read as a setting.
        enableServiceLinks: false
        containers:
          - name: vllm
            image: "vllm-supervisor"
            args:
              - "Qwen/Qwen3-235B-A22B"
              - "--port"
              - "8000"
              - "--tensor-parallel-size=8"
              - "--pipeline-parallel-size=2"
              - "--nnodes=$(LWS_GROUP_SIZE)"
              - "--node-rank=$(LWS_WORKER_INDEX)"
              - "--master-addr=$(LWS_LEADER_ADDRESS)"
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
                nvidia.com/gpu: 8
              requests:
                cpu: "16"
                memory: 256Gi
            volumeMounts:
              # With a subPath, the pod would never see a change to the ConfigMap.
              - {name: config, mountPath: /etc/vllm-supervisor, readOnly: true}
              - {name: state, mountPath: /var/lib/vllm-supervisor}
              - {name: cache, mountPath: /root/.cache}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: config
            configMap: {name: vllm-multi-node}
          # The pods are recreated after a fault, so their state and the model are kept on the node.
          - name: state
            hostPath: {path: "/var/lib/vllm-supervisor", type: DirectoryOrCreate}
          - name: cache
            hostPath: {path: "/var/cache/vllm", type: DirectoryOrCreate}
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 16Gi}
    workerTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: vllm-multi-node
          role: worker
        annotations:
          # Helm changes this value with the ConfigMap, so that the pods are replaced.
          checksum/config: "628d0ed32580420493803ddde535b525d01cb3eb644db4721556c3d00d460e9a"
      spec:
        # This leaves time for preStop, drain-timeout and stop-timeout.
        terminationGracePeriodSeconds: 75
        # A Service named vllm would inject VLLM_PORT, which vLLM would read as a setting.
        enableServiceLinks: false
        containers:
          - name: vllm
            image: "vllm-supervisor"
            args:
              - "Qwen/Qwen3-235B-A22B"
              - "--port"
              - "8000"
              - "--tensor-parallel-size=8"
              - "--pipeline-parallel-size=2"
              - "--nnodes=$(LWS_GROUP_SIZE)"
              - "--node-rank=$(LWS_WORKER_INDEX)"
              - "--master-addr=$(LWS_LEADER_ADDRESS)"
              - "--headless"
            env:
              - {name: VLLM_SUPERVISOR_CONFIG, value: /etc/vllm-supervisor/supervisor.yaml}
            # This Secret may hold HF_TOKEN, VLLM_API_KEY and VLLM_SUPERVISOR_WEBHOOK.
            envFrom:
              - secretRef: {name: "vllm-supervisor", optional: true}
            ports:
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
              # The leader needs its workers until it has drained. A group is replaced only when all
              # its pods are gone, so the wait ends as soon as the leader's supervisor has exited.
              preStop:
                exec:
                  command:
                    - timeout
                    - "50"
                    - sh
                    - -c
                    - >-
                      while vllm-supervisor status --supervisor-listen "$LWS_LEADER_ADDRESS:9000";
                      do sleep 1; done >/dev/null
            terminationMessagePolicy: FallbackToLogsOnError
            resources:
              limits:
                nvidia.com/gpu: 8
              requests:
                cpu: "16"
                memory: 256Gi
            volumeMounts:
              # With a subPath, the pod would never see a change to the ConfigMap.
              - {name: config, mountPath: /etc/vllm-supervisor, readOnly: true}
              - {name: state, mountPath: /var/lib/vllm-supervisor}
              - {name: cache, mountPath: /root/.cache}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: config
            configMap: {name: vllm-multi-node}
          # The pods are recreated after a fault, so their state and the model are kept on the node.
          - name: state
            hostPath: {path: "/var/lib/vllm-supervisor", type: DirectoryOrCreate}
          - name: cache
            hostPath: {path: "/var/cache/vllm", type: DirectoryOrCreate}
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-multi-node-api
spec:
  selector:
    app.kubernetes.io/name: vllm-multi-node
    role: leader
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# docs/settings.md lists the keys of supervisor.yaml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: vllm-multi-node
data:
  supervisor.yaml: |
    version: 1
