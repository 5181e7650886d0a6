# Runs one model on two nodes. After a fault the supervisor exits, and the controller recreates the
# whole group. If the diagnosis advises new flags, add them to both lists of arguments.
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
        labels: {app.kubernetes.io/name: vllm-multi-node, role: leader}
      spec:
        terminationGracePeriodSeconds: 75
        enableServiceLinks: false
        containers:
          - name: vllm
            image: vllm-supervisor
            args:
              - Qwen/Qwen3-235B-A22B
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
            envFrom:
              - secretRef: {name: vllm-supervisor, optional: true}
            ports:
              - {name: http, containerPort: 8000}
              - {name: supervisor, containerPort: 9000}
            startupProbe:
              httpGet: {path: /livez, port: supervisor}
              periodSeconds: 2
              failureThreshold: 60
            livenessProbe:
              httpGet: {path: /livez, port: supervisor}
              timeoutSeconds: 5
              failureThreshold: 6
            readinessProbe:
              httpGet: {path: /readyz, port: supervisor}
              periodSeconds: 2
              timeoutSeconds: 2
            lifecycle:
              preStop:
                exec: {command: [sleep, "5"]}
            terminationMessagePolicy: FallbackToLogsOnError
            resources:
              requests: {cpu: "16", memory: 256Gi}
              limits: {nvidia.com/gpu: 8}
            volumeMounts:
              - {name: state, mountPath: /var/lib/vllm-supervisor}
              - {name: cache, mountPath: /root/.cache}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          # The pods are recreated after a fault, so their state and the model are kept on the node.
          - name: state
            hostPath: {path: /var/lib/vllm-supervisor, type: DirectoryOrCreate}
          - name: cache
            hostPath: {path: /var/cache/vllm, type: DirectoryOrCreate}
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 16Gi}
    workerTemplate:
      metadata:
        labels: {app.kubernetes.io/name: vllm-multi-node, role: worker}
      spec:
        terminationGracePeriodSeconds: 75
        enableServiceLinks: false
        containers:
          - name: vllm
            image: vllm-supervisor
            args:
              - Qwen/Qwen3-235B-A22B
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --headless
            envFrom:
              - secretRef: {name: vllm-supervisor, optional: true}
            ports:
              - {name: supervisor, containerPort: 9000}
            startupProbe:
              httpGet: {path: /livez, port: supervisor}
              periodSeconds: 2
              failureThreshold: 60
            livenessProbe:
              httpGet: {path: /livez, port: supervisor}
              timeoutSeconds: 5
              failureThreshold: 6
            readinessProbe:
              httpGet: {path: /readyz, port: supervisor}
              periodSeconds: 2
              timeoutSeconds: 2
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
              requests: {cpu: "16", memory: 256Gi}
              limits: {nvidia.com/gpu: 8}
            volumeMounts:
              - {name: state, mountPath: /var/lib/vllm-supervisor}
              - {name: cache, mountPath: /root/.cache}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          # The pods are recreated after a fault, so their state and the model are kept on the node.
          - name: state
            hostPath: {path: /var/lib/vllm-supervisor, type: DirectoryOrCreate}
          - name: cache
            hostPath: {path: /var/cache/vllm, type: DirectoryOrCreate}
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-multi-node-api
spec:
  selector: {app.kubernetes.io/name: vllm-multi-node, role: leader}
  ports:
    - {name: http, port: 8000, targetPort: http}
