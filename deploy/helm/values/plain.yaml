# `make deploy-files` renders deploy/kubernetes/base and deploy/kubernetes/monitoring with these values.
# People apply those files over a running install, so they turn on nothing that changes its traffic.
proxy: false
# Without the proxy, /accepting would gain nothing, and an image of an earlier release lacks it.
readinessPath: /readyz
networkPolicy:
  enabled: false
monitoring:
  podMonitor: true
  rules: true
  otherReleases: [vllm-multi-node]
