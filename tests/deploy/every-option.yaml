# Gives every value of the chart, so that every branch of its templates is rendered.
nameOverride: other
image: {repository: example/vllm-supervisor, tag: "1.0", pullPolicy: IfNotPresent}
engine: vllm
model: example/model
args: [--max-model-len, 1048576, '--speculative-config={"method": "ngram"}']
port: 8100
vllmConfig: {max-num-seqs: 8}
settings: {hang-timeout: 2m}
onConfigChange: roll
secret: keys
env:
  - {name: VLLM_LOGGING_LEVEL, value: DEBUG}
replicas: 2
autoscaled: true
proxy: true
failover: true
readinessPath: /accepting
nodes: 1
restartTogether: true
resources:
  limits: {nvidia.com/gpu: null, amd.com/gpu: 2}
storage:
  state: {size: 2Gi, storageClassName: fast, hostPath: /srv/state}
  cache: {existingClaim: models}
  sharedMemory: 2Gi
service:
  type: LoadBalancer
  annotations: {example.com/internal: "true"}
networkPolicy:
  enabled: true
  adminFrom:
    - podSelector: {matchLabels: {app: scraper}}
  apiFrom:
    - podSelector: {matchLabels: {app: gateway}}
  extraIngress:
    - ports: [{port: 5600}]
monitoring:
  podMonitor: true
  rules: true
  dashboard: true
  labels: {release: prometheus}
  otherReleases: [embeddings]
terminationGracePeriodSeconds: 120
podSecurityContext: {fsGroup: 2000}
securityContext: {runAsUser: 2000}
podLabels: {team: search}
podAnnotations: {example.com/owner: search}
extraVolumes:
  - {name: adapters, emptyDir: {}}
extraVolumeMounts:
  - {name: adapters, mountPath: /adapters}
imagePullSecrets: [{name: registry}]
nodeSelector: {pool: gpu}
tolerations: [{key: gpu, operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: pool, operator: Exists}]
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: {matchLabels: {team: search}}
priorityClassName: serving
runtimeClassName: gpu
serviceAccountName: vllm
