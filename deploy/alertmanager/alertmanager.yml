# Until you give the receivers an address, alerts appear only in Alertmanager's web interface.
route:
  receiver: ticket
  group_by: [alertname, namespace]
  group_wait: 5m
  repeat_interval: 24h
  routes:
    - matchers: [severity="page"]
      receiver: page
      group_wait: 30s
      repeat_interval: 4h

receivers:
  - name: page
    #pagerduty_configs:
    #  - routing_key_file: /etc/alertmanager/pagerduty-key
    #    description: '{{ range .Alerts }}{{ .Annotations.summary }} {{ end }}'
  - name: ticket
    #slack_configs:
    #  - api_url_file: /etc/alertmanager/slack-url
    #    text: '{{ range .Alerts }}{{ .Annotations.summary }} {{ .Annotations.runbook_url }} {{ end }}'

# An outage can fire several alerts. These rules send only the most specific one.
inhibit_rules:
  - source_matchers: [alertname="VllmHardwareFault"]
    target_matchers: [alertname=~"Vllm(GaveUp|CrashLoop|Down|SlowStart|NeverServed|SupervisorSilent)"]
    equal: [job, instance]
  - source_matchers: [alertname="VllmGaveUp"]
    target_matchers: [alertname=~"Vllm(CrashLoop|Down|SlowStart|NeverServed|SupervisorSilent)"]
    equal: [job, instance]
  - source_matchers: [alertname=~"Vllm(CrashLoop|Down)"]
    target_matchers: [alertname=~"Vllm(SlowStart|NeverServed|Recovered)"]
    equal: [job, instance]
