# Made by `make deploy-files` from the chart, with deploy/helm/values/plain.yaml.
apiVersion: v1
kind: Service
metadata:
  name: vllm-supervisor
spec:
  selector:
    app.kubernetes.io/name: vllm-supervisor
  ports:
    - {name: http, port: 8000, targetPort: http}
