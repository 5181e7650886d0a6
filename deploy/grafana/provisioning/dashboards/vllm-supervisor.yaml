apiVersion: 1
providers:
  - name: vllm-supervisor
    type: file
    options:
      path: /dashboards
