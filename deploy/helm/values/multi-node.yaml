# Runs one model on two nodes. `make deploy-files` renders deploy/kubernetes/multi-node with these values.
nodes: 2
model: Qwen/Qwen3-235B-A22B
args:
  - --tensor-parallel-size=8
  - --pipeline-parallel-size=2
resources:
  requests: {cpu: "16", memory: 256Gi}
  limits: {nvidia.com/gpu: 8}
# Each pod takes a whole node, so it can use that node's folder.
storage:
  state: {folderPerPod: false}
# What RDMA needs depends on the cluster, so these pods have the cluster's defaults.
podSecurityContext: null
securityContext: null
