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
      - expr: &firing sum by (alertname, kind, severity) (ALERTS{alertstate="firing"})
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
          - labels: '{alertname="VllmDown",severity="page",kind="gpu_oom"}'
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
          - labels: '{alertname="VllmGaveUp",severity="page",kind="weight_mismatch"}'
            value: 1
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - labels: '{alertname="VllmGaveUp",severity="page",kind="weight_mismatch"}'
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
          - labels: '{alertname="VllmHardwareFault",severity="page",kind="hardware_fault"}'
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
          - labels: '{alertname="VllmHardwareFault",severity="page",kind="hardware_fault"}'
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
          - labels: '{alertname="VllmCrashLoop",severity="page",kind="device_fault"}'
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
          - labels: '{alertname="VllmCrashLoop",severity="page",kind="engine_hang"}'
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
          - labels: '{alertname="VllmDegraded",severity="ticket",kind="device_fault"}'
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
