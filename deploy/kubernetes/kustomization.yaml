# Everything, for a cluster with the Prometheus Operator. Without one, apply base/ alone.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base, monitoring]
