# Run these tests with: promtool test rules rules_test.yml
# Each check lists every alert that fires at that moment, so it also proves that no other fires.
rule_files: [rules.yml]
evaluation_interval: 1m
tests:
  # A first start pulls the image for twenty minutes, and then loads for ninety.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 0x19 1x100
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: _x20 0x89 1x10
      - series: 'vllm_supervisor_starting_seconds{job="s",instance="a"}'
        values: _x20 0+60x89 0x10
      - series: 'vllm_supervisor_usual_start_seconds{job="s",instance="a"}'
        values: _x20 0x89 5400x10
      - series: 'vllm_supervisor_unready_seconds{job="s",instance="a"}'
        values: _x20 0x100
      - series: 'vllm_supervisor_startup_phase{job="s",instance="a",phase="loading_weights"}'
        values: _x20 1x89 0x10
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="none"}'
        values: _x20 1x100
      - series: 'vllm_supervisor_gave_up{job="s",instance="a"}'
        values: _x20 0x100
      - series: 'vllm_supervisor_consecutive_failures{job="s",instance="a"}'
        values: _x20 0x100
    promql_expr_test:
      - expr: &firing sum by (alertname, kind, phase, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: []
      - expr: *firing
        eval_time: 100m
        exp_samples: []
      - expr: *firing
        eval_time: 115m
        exp_samples: []

  # The engine crashes and restarts normally. This fires a ticket for an hour.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x120
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 1x9 0x3 1x80
      - series: 'vllm_supervisor_unready_seconds{job="s",instance="a"}'
        values: 0x9 0+60x3 0x80
      - series: 'vllm_supervisor_usual_start_seconds{job="s",instance="a"}'
        values: 180x94
      - series: 'vllm_supervisor_faults_total{job="s",instance="a",kind="engine_crash",phase="serving"}'
        values: 0x9 1x84
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="engine_crash"}'
        values: 0x9 1x84
    promql_expr_test:
      - expr: *firing
        eval_time: 13m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - labels: '{alertname="VllmRecovered",severity="ticket",kind="engine_crash"}'
            value: 1
      - expr: *firing
        eval_time: 80m
        exp_samples: []

  # The engine does not come back from a restart. The alert ends when the operator runs `pause`.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_unready_seconds{job="s",instance="a"}'
        values: 0+60x30
      - series: 'vllm_supervisor_usual_start_seconds{job="s",instance="a"}'
        values: 120x30
      - series: 'vllm_supervisor_paused{job="s",instance="a"}'
        values: 0x19 1x10
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="gpu_oom"}'
        values: 1x30
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="none"}'
        values: 0x30
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - labels: '{alertname="VllmDown",severity="page"}'
            value: 1
      - expr: *firing
        eval_time: 25m
        exp_samples: []

  # A start is slow, on a server where it usually takes two minutes.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_starting_seconds{job="s",instance="a"}'
        values: 0+60x30
      - series: 'vllm_supervisor_usual_start_seconds{job="s",instance="a"}'
        values: 120x30
      - series: 'vllm_supervisor_startup_phase{job="s",instance="a",phase="compiling"}'
        values: 1x30
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples: []
      - expr: *firing
        eval_time: 17m
        exp_samples:
          - labels: '{alertname="VllmSlowStart",severity="page"}'
            value: 1

  # The supervisor gives up and exits after one scrape. Later the server is repaired.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x5 0x13 1x10
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 0x5 stale _x13 1x10
      - series: 'vllm_supervisor_gave_up{job="s",instance="a"}'
        values: 0x4 1 stale _x13 0x10
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="weight_mismatch"}'
        values: 0x4 1 stale _x13 1x10
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="none"}'
        values: 1x4 0 stale _x13 0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - labels: '{alertname="VllmGaveUp",severity="page"}'
            value: 1
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - labels: '{alertname="VllmGaveUp",severity="page"}'
            value: 1
          - labels: '{alertname="VllmSupervisorSilent",severity="page"}'
            value: 1
      - expr: *firing
        eval_time: 21m
        exp_samples: []

  # The engine serves again after a hardware fault.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x120
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 1x4 0 1x80
      - series: 'vllm_supervisor_faults_total{job="s",instance="a",kind="hardware_fault",phase="startup"}'
        values: 0x4 1x81
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - labels: '{alertname="VllmHardwareFault",severity="page"}'
            value: 1
      - expr: *firing
        eval_time: 75m
        exp_samples: []

  # A hardware fault comes before the first scrape.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x120
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 0 stale
      - series: 'vllm_supervisor_faults_total{job="s",instance="a",kind="hardware_fault",phase="startup"}'
        values: 1 stale
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="hardware_fault"}'
        values: 1 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - labels: '{alertname="VllmHardwareFault",severity="page"}'
            value: 1

  # The four faults of the whole ladder are not a crash loop, but a fifth fault is.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_consecutive_failures{job="s",instance="a"}'
        values: 0 1 2 3 4x5 5x5
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="device_fault"}'
        values: 0 1x14
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: []
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - labels: '{alertname="VllmCrashLoop",severity="page"}'
            value: 1

  # Five crashes in an hour are a crash loop, even if they are far enough apart to reset the count.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_consecutive_failures{job="s",instance="a"}'
        values: 1x60
      - series: 'vllm_supervisor_faults_total{job="s",instance="a",kind="engine_hang",phase="serving"}'
        values: 0x10 1x10 2x10 3x10 4x10 5x10
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="engine_hang"}'
        values: 1x65
    promql_expr_test:
      - expr: *firing
        eval_time: 50m
        exp_samples: []
      - expr: *firing
        eval_time: 58m
        exp_samples:
          - labels: '{alertname="VllmCrashLoop",severity="page"}'
            value: 1

  # One scrape is missed, and later the machine is lost.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1 1 0 1x4 0x10
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 1 1 stale 1x4 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 14m
        exp_samples:
          - labels: '{alertname="VllmSupervisorSilent",severity="page"}'
            value: 1

  # The only pod loses its node, so Prometheus no longer has a target.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x9 stale
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 1x9 stale
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - labels: '{alertname="VllmSupervisorSilent",severity="page"}'
            value: 1

  # A restart fires no old alert again, after an earlier hardware fault or a recent repair.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x120
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 1x99 0x4 1x9 0x5
      - series: 'vllm_supervisor_gave_up{job="s",instance="a"}'
        values: 0x99 1x4 0x15
      - series: 'vllm_supervisor_faults_total{job="s",instance="a",kind="hardware_fault",phase="serving"}'
        values: 0 1x120
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="hardware_fault"}'
        values: 0 1x120
    promql_expr_test:
      - expr: *firing
        eval_time: 118m
        exp_samples: []

  # The engine keeps running with steps.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_degraded{job="s",instance="a",step="eager"}'
        values: 0x4 1x30
      - series: 'vllm_supervisor_degraded{job="s",instance="a",step="sync_scheduling"}'
        values: 0x4 1x30
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="device_fault"}'
        values: 1x35
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: []
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - labels: '{alertname="VllmDegraded",severity="ticket"}'
            value: 1

  # The engine gives bad output.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x120
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 1x20
      - series: 'vllm_supervisor_bad_output{job="s",instance="a"}'
        values: 0x9 1x10
      - series: 'vllm_supervisor_faults_total{job="s",instance="a",kind="bad_output",phase="serving"}'
        values: 0x9 1x10
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - labels: '{alertname="VllmBadOutput",severity="ticket"}'
            value: 1

  # A LoRA adapter is missing after a restart.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_missing_loras{job="s",instance="a"}'
        values: 0x9 1x10
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - labels: '{alertname="VllmLoraMissing",severity="ticket"}'
            value: 1

  # A standby that keeps failing to start is missing all the time. One that is off is not missing.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x150
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 1x50
      - series: 'vllm_supervisor_standby_state{job="s",instance="a",state="none"}'
        values: 0x9 1x9 0x9 1x20
      - series: 'vllm_supervisor_standby_state{job="s",instance="a",state="starting"}'
        values: 0x19 1x9 0x20
      - series: 'vllm_supervisor_ready{job="s",instance="b"}'
        values: 1x50
      - series: 'vllm_supervisor_standby_state{job="s",instance="b",state="off"}'
        values: 1x50
    promql_expr_test:
      - expr: *firing
        eval_time: 38m
        exp_samples: []
      - expr: *firing
        eval_time: 42m
        exp_samples:
          - labels: '{alertname="VllmStandbyMissing",severity="ticket"}'
            value: 1

  # A group loses its link to a node, and later the engine fails. Both ends miss the other, but
  # only the leader says that the engine is down.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x40
      - series: 'vllm_supervisor_group_follower{job="s",instance="a"}'
        values: 0x40
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 1x19 0x20
      - series: 'vllm_supervisor_unready_seconds{job="s",instance="a"}'
        values: 0x19 0+60x20
      - series: 'vllm_supervisor_usual_start_seconds{job="s",instance="a"}'
        values: 120x40
      - series: 'vllm_supervisor_group_node_missing{job="s",instance="a",rank="1"}'
        values: 0x9 1x30
      - series: 'up{job="s",instance="b"}'
        values: 1x40
      - series: 'vllm_supervisor_group_follower{job="s",instance="b"}'
        values: 1x40
      - series: 'vllm_supervisor_ready{job="s",instance="b"}'
        values: 1x19 0x20
      - series: 'vllm_supervisor_unready_seconds{job="s",instance="b"}'
        values: 0x19 0+60x20
      - series: 'vllm_supervisor_usual_start_seconds{job="s",instance="b"}'
        values: 120x40
      - series: 'vllm_supervisor_group_node_missing{job="s",instance="b",rank="0"}'
        values: 0x9 1x30
    promql_expr_test:
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - labels: '{alertname="VllmNodeUnreachable",severity="ticket"}'
            value: 2
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - labels: '{alertname="VllmDown",severity="page"}'
            value: 1
          - labels: '{alertname="VllmNodeMissing",severity="page"}'
            value: 2
    alert_rule_test:
      - alertname: VllmNodeMissing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: page}
            exp_annotations:
              summary: a cannot launch, because it waits for node 1
              description: Run `vllm-supervisor status` to see each node's host and its problem.
              runbook_url: docs/runbook.md#vllmnodemissing
          - exp_labels: {job: s, instance: b, severity: page}
            exp_annotations:
              summary: b cannot launch, because it waits for node 0
              description: Run `vllm-supervisor status` to see each node's host and its problem.
              runbook_url: docs/runbook.md#vllmnodemissing

  # The kind and the phase change while the alerts fire. Each stays one alert, and only its summary
  # changes. The summary never takes the kind or the phase of another server.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_unready_seconds{job="s",instance="a"}'
        values: 3000+60x40
      - series: 'vllm_supervisor_starting_seconds{job="s",instance="a"}'
        values: 3000+60x40
      - series: 'vllm_supervisor_usual_start_seconds{job="s",instance="a"}'
        values: 120x40
      - series: 'vllm_supervisor_consecutive_failures{job="s",instance="a"}'
        values: 5x40
      - series: 'vllm_supervisor_gave_up{job="s",instance="a"}'
        values: 1x40
      - series: 'vllm_supervisor_degraded{job="s",instance="a",step="eager"}'
        values: 1x40
      - series: 'vllm_supervisor_faults_total{job="s",instance="a",kind="hardware_fault",phase="serving"}'
        values: 0 1x39
      - series: 'vllm_supervisor_faults_total{job="s",instance="a",kind="hardware_fault",phase="startup"}'
        values: 0x19 1x20
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="gpu_oom"}'
        values: 1x19 0x20
      - series: 'vllm_supervisor_last_fault{job="s",instance="a",kind="engine_hang"}'
        values: 0x19 1x20
      - series: 'vllm_supervisor_startup_phase{job="s",instance="a",phase="loading_weights"}'
        values: 1x19 0x20
      - series: 'vllm_supervisor_startup_phase{job="s",instance="a",phase="compiling"}'
        values: 0x19 1x20
      - series: 'vllm_supervisor_last_fault{job="s",instance="b",kind="device_fault"}'
        values: 1x40
      - series: 'vllm_supervisor_startup_phase{job="s",instance="b",phase="configuring"}'
        values: 1x40
    promql_expr_test:
      # This counts every alert that has fired at any time, so a second one would make it 2.
      - expr: count by (alertname) (count_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="VllmCrashLoop"}', value: 1}
          - {labels: '{alertname="VllmDegraded"}', value: 1}
          - {labels: '{alertname="VllmDown"}', value: 1}
          - {labels: '{alertname="VllmGaveUp"}', value: 1}
          - {labels: '{alertname="VllmHardwareFault"}', value: 1}
          - {labels: '{alertname="VllmSlowStart"}', value: 1}
    alert_rule_test:
      - alertname: VllmDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: page}
            exp_annotations:
              summary: 'a has been down for longer than a restart should take; last fault: gpu_oom'
              description: The engine has been down for five minutes longer than twice its usual start-up time.
              runbook_url: docs/runbook.md#vllmdown
      - alertname: VllmDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: page}
            exp_annotations:
              summary: 'a has been down for longer than a restart should take; last fault: engine_hang'
              description: The engine has been down for five minutes longer than twice its usual start-up time.
              runbook_url: docs/runbook.md#vllmdown
      - alertname: VllmSlowStart
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: page}
            exp_annotations:
              summary: 'a is starting far more slowly than usual; phase: loading_weights'
              description: The current start has taken ten minutes longer than three times the last cold start.
              runbook_url: docs/runbook.md#vllmslowstart
      - alertname: VllmSlowStart
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: page}
            exp_annotations:
              summary: 'a is starting far more slowly than usual; phase: compiling'
              description: The current start has taken ten minutes longer than three times the last cold start.
              runbook_url: docs/runbook.md#vllmslowstart
      - alertname: VllmCrashLoop
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: page}
            exp_annotations:
              summary: 'a keeps failing; last fault: engine_hang'
              description: The engine has failed five times in a row, or five times in one hour.
              runbook_url: docs/runbook.md#vllmcrashloop
      - alertname: VllmGaveUp
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: page}
            exp_annotations:
              summary: 'a is down, and its supervisor gave up: engine_hang'
              description: Another restart is not expected to help. Read the diagnosis at the end of the log, and fix the cause.
              runbook_url: docs/runbook.md#vllmgaveup

  # A first start never ends, although its launch is repeated. A pause silences the alert.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x150
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 0x150
      - series: 'vllm_supervisor_unready_seconds{job="s",instance="a"}'
        values: 0x150
      - series: 'vllm_supervisor_paused{job="s",instance="a"}'
        values: 0x139 1x10
      - series: 'vllm_supervisor_starting_seconds{job="s",instance="a"}'
        values: 0+60x99 0+60x50
      - series: 'vllm_supervisor_usual_start_seconds{job="s",instance="a"}'
        values: 0x150
      - series: 'vllm_supervisor_startup_phase{job="s",instance="a",phase="compiling"}'
        values: 1x99 0x50
      - series: 'vllm_supervisor_startup_phase{job="s",instance="a",phase="loading_weights"}'
        values: 0x99 1x50
    promql_expr_test:
      - expr: *firing
        eval_time: 119m
        exp_samples: []
      - expr: *firing
        eval_time: 121m
        exp_samples:
          - labels: '{alertname="VllmNeverServed",severity="page"}'
            value: 1
      - expr: *firing
        eval_time: 145m
        exp_samples: []
    alert_rule_test:
      - alertname: VllmNeverServed
        eval_time: 121m
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: page}
            exp_annotations:
              summary: 'a has not finished its first start in two hours; phase: loading_weights'
              description: The engine has never served with this command.
              runbook_url: docs/runbook.md#vllmneverserved

  # A long outage of an engine that has served is not a first start.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x150
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 0x130
      - series: 'vllm_supervisor_unready_seconds{job="s",instance="a"}'
        values: 60+60x130
      - series: 'vllm_supervisor_usual_start_seconds{job="s",instance="a"}'
        values: 120x130
    promql_expr_test:
      - expr: *firing
        eval_time: 125m
        exp_samples:
          - labels: '{alertname="VllmDown",severity="page"}'
            value: 1

  # A poison request is refused for an hour.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_refusals{job="s",instance="a"}'
        values: 0x9 1x59 0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - labels: '{alertname="VllmRequestsRefused",severity="ticket"}'
            value: 1
      - expr: *firing
        eval_time: 75m
        exp_samples: []

  # The probes of server a do not run the model. Server b is a headless node, and c is starting again.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x150
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 1x30
      - series: 'vllm_supervisor_probe_exercises_model{job="s",instance="a"}'
        values: 0x19 1x10
      - series: 'vllm_supervisor_probes_total{job="s",instance="a",outcome="shallow"}'
        values: 1+15x30
      - series: 'vllm_supervisor_ready{job="s",instance="b"}'
        values: 1x30
      - series: 'vllm_supervisor_probe_exercises_model{job="s",instance="b"}'
        values: 0x30
      - series: 'vllm_supervisor_probes_total{job="s",instance="b",outcome="shallow"}'
        values: 0x30
      - series: 'vllm_supervisor_ready{job="s",instance="c"}'
        values: 0x30
      - series: 'vllm_supervisor_probe_exercises_model{job="s",instance="c"}'
        values: 0x30
      - series: 'vllm_supervisor_probes_total{job="s",instance="c",outcome="passed"}'
        values: 90x30
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - labels: '{alertname="VllmHangsUndetected",severity="ticket"}'
            value: 1
      - expr: *firing
        eval_time: 25m
        exp_samples: []

  # A server is cordoned for ninety minutes.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_cordoned{job="s",instance="a"}'
        values: 1x89 0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 59m
        exp_samples: []
      - expr: *firing
        eval_time: 61m
        exp_samples:
          - labels: '{alertname="VllmCordoned",severity="ticket"}'
            value: 1
      - expr: *firing
        eval_time: 95m
        exp_samples: []

  # A pause has no deadline.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_paused{job="s",instance="a"}'
        values: 1x89 0x10
      - series: 'vllm_supervisor_pause_remaining_seconds{job="s",instance="a"}'
        values: NaN+0x100
    promql_expr_test:
      - expr: *firing
        eval_time: 59m
        exp_samples: []
      - expr: *firing
        eval_time: 61m
        exp_samples:
          - labels: '{alertname="VllmPaused",severity="ticket"}'
            value: 1
      - expr: *firing
        eval_time: 95m
        exp_samples: []

  # A pause has a deadline, five hours away.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_paused{job="s",instance="a"}'
        values: 1x299 0x10
      - series: 'vllm_supervisor_pause_remaining_seconds{job="s",instance="a"}'
        values: 18000-60x299 NaN+0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 239m
        exp_samples: []
      - expr: *firing
        eval_time: 241m
        exp_samples:
          - labels: '{alertname="VllmPaused",severity="ticket"}'
            value: 1
      - expr: *firing
        eval_time: 299m
        exp_samples:
          - labels: '{alertname="VllmPaused",severity="ticket"}'
            value: 1
      - expr: *firing
        eval_time: 305m
        exp_samples: []

  # One reload succeeds, and a later one is rolled back.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_reloads_total{job="s",instance="a",outcome="done"}'
        values: 0x4 1x95
      - series: 'vllm_supervisor_reloads_total{job="s",instance="a",outcome="rolled_back"}'
        values: 0x19 1x80
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: []
      - expr: *firing
        eval_time: 22m
        exp_samples:
          - labels: '{alertname="VllmReloadRolledBack",severity="ticket"}'
            value: 1
      - expr: *firing
        eval_time: 85m
        exp_samples: []

  # The arguments of a reload are written into the service's files only after three hours.
  - interval: 1m
    input_series:
      - series: 'vllm_supervisor_command_differs{job="s",instance="a"}'
        values: 1x179 0x10
    promql_expr_test:
      - expr: *firing
        eval_time: 119m
        exp_samples: []
      - expr: *firing
        eval_time: 121m
        exp_samples:
          - labels: '{alertname="VllmCommandDiffers",severity="ticket"}'
            value: 1
      - expr: *firing
        eval_time: 185m
        exp_samples: []

  # Availability counts a silent supervisor as down.
  - interval: 1m
    input_series:
      - series: 'up{job="s",instance="a"}'
        values: 1x7 0x1
      - series: 'vllm_supervisor_ready{job="s",instance="a"}'
        values: 1x5 0x1 stale
    promql_expr_test:
      - expr: round(100 * job:vllm_supervisor_available:ratio_1d)
        eval_time: 9m
        exp_samples:
          - labels: '{job="s"}'
            value: 60
