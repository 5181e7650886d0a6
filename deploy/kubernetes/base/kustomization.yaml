apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [statefulset.yaml, service.yaml, config-map.yaml, disruption-budget.yaml]
# Name the image that you built from the Dockerfile and pushed.
images:
  - name: vllm-supervisor
    newName: vllm-supervisor
    newTag: latest
