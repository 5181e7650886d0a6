# docs/kubernetes.md explains the choices. Every object is named after the release, or after this.
nameOverride: ""

# Name the image that you built from the Dockerfile and pushed.
image:
  repository: vllm-supervisor
  tag: ""
  pullPolicy: ""

# These four make the command line, so a change to them replaces the pods. The engine is vllm or sglang.
engine: vllm
model: Qwen/Qwen3-0.6B
args: []
# The supervisor's own routes are at this port plus 1000.
port: 8000

# The engine's --config file, such as {max-model-len: 8192}. A `model` here replaces the one above.
vllmConfig: {}
# The supervisor's settings, such as {hang-timeout: 2m, spare: true}. See docs/settings.md.
settings: {}
# With `wait`, a change to vllmConfig or settings takes effect at `vllm-supervisor reload`, which can
# roll back. With `roll`, it replaces the pods. On several nodes it always replaces them.
onConfigChange: wait

# The name of a Secret whose keys become variables, such as HF_TOKEN, VLLM_API_KEY and
# VLLM_SUPERVISOR_WEBHOOK. The pods do not start without it. If you name none, they use the Secret
# `vllm-supervisor` if it exists.
secret: ""
# More variables, as a container's `env`.
env: []

# The number of servers. On several nodes, each is a group of pods.
replicas: 1
# Leave the StatefulSet's count to an autoscaler. `replicas` then only chooses the mode.
autoscaled: false
# Keep requests alive through a restart or a reload. On several nodes, it needs restartTogether.
proxy: true
# With the proxy and several replicas on one node each, send requests to the others while one does not serve.
failover: true
# The default is /accepting for one replica on one node or with restartTogether, and /readyz otherwise.
readinessPath: ""

# With 2 or more, each server is a LeaderWorkerSet's group of this many pods.
nodes: 1
# On several nodes, let the supervisors restart the engine together, with steps and the proxy. The
# Secret must have the key VLLM_SUPERVISOR_GROUP_SECRET. Otherwise each fault recreates the pods.
restartTogether: false

resources:
  requests: {cpu: "2", memory: 16Gi}
  limits: {nvidia.com/gpu: 1}

# On one node, each replica gets its own claims, and Kubernetes lets no upgrade change them. A group's
# pods are recreated after a fault and can have no claims of their own, so they use the hostPath.
storage:
  # The history and the incidents.
  state:
    size: 1Gi
    storageClassName: ""
    hostPath: /var/lib/vllm-supervisor
    # Two pods on one node cannot share a folder, so each gets its own below the hostPath.
    folderPerPod: true
  # The model and its compiled kernels.
  cache:
    size: 100Gi
    storageClassName: ""
    hostPath: /var/cache/vllm
    # All pods use this claim instead, if you name one.
    existingClaim: ""
  sharedMemory: 16Gi

service:
  type: ClusterIP
  annotations: {}

# The supervisor's port has no key. With this policy, only the release's own pods and the peers in
# adminFrom can reach it.
networkPolicy:
  enabled: true
  adminFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # The peers that may reach vLLM's port. If there are none, all may.
  apiFrom: []
  # Rules for any other port that must be open, such as that of a KV connector.
  extraIngress: []

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  # The rules and the dashboard cover every supervisor, so turn them on in one release only.
  rules: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # Your Prometheus may select its objects by a label, such as `release: kube-prometheus-stack`.
  labels: {}
  # The PodMonitor also scrapes the releases with these names.
  otherReleases: []

# This must cover 5 s for the preStop hook, drain-timeout, stop-timeout and vLLM's --shutdown-timeout.
terminationGracePeriodSeconds: 75

# The rest is passed to the pod or its container unchanged.
podSecurityContext:
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
podLabels: {}
podAnnotations: {}
extraVolumes: []
extraVolumeMounts: []
imagePullSecrets: []
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""
serviceAccountName: ""
