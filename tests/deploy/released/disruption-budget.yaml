apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vllm-supervisor
spec:
  maxUnavailable: 1
  # A pod on a broken GPU must not keep its node from being drained.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: vllm-supervisor}
