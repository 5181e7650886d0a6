# Made by `make deploy-files` from the chart, with deploy/helm/values/plain.yaml.
# docs/settings.md lists the keys of supervisor.yaml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: vllm-supervisor
data:
  supervisor.yaml: |
    version: 1
