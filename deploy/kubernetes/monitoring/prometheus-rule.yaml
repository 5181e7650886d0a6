# Made by `make deploy-files` from deploy/prometheus/rules.yml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: vllm-supervisor
spec:
  groups:
    - name: vllm-supervisor-availability
      rules:
        # A supervisor that no longer answers counts as down. One that never did is not ours yet.
        - record: instance:vllm_supervisor_available:bool
          expr: |
            vllm_supervisor_ready
              or (up == 0 and on (job, instance) last_over_time(vllm_supervisor_ready[1d]))
              or (0 * last_over_time(vllm_supervisor_ready[1h]) unless on (job) up)
        - record: instance:vllm_supervisor_available:ratio_1h
          expr: avg_over_time(instance:vllm_supervisor_available:bool[1h])
        - record: instance:vllm_supervisor_available:ratio_1d
          expr: avg_over_time(instance:vllm_supervisor_available:bool[1d])
        - record: job:vllm_supervisor_available:ratio_1d
          expr: avg by (job) (instance:vllm_supervisor_available:ratio_1d)

    - name: vllm-supervisor-pages
      rules:
        # A normal restart takes as long as the last start did. A first load has no unready time.
        - alert: VllmDown
          expr: |
            (vllm_supervisor_unready_seconds > 300 + 2 * vllm_supervisor_usual_start_seconds
              unless vllm_supervisor_paused == 1)
              * on (job, instance) group_left (kind) topk by (job, instance) (1, vllm_supervisor_last_fault == 1)
          labels: {severity: page}
          annotations:
            summary: '{{ or $labels.server $labels.instance }} is down for longer than a restart takes; last fault: {{ $labels.kind }}'
            description: The engine served before, and has not come back.
            runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmdown'

        # The ten minutes allow for a cold compile. A first load has no usual time.
        - alert: VllmSlowStart
          expr: |
            (vllm_supervisor_starting_seconds > 600 + 3 * (vllm_supervisor_usual_start_seconds > 0)
              unless vllm_supervisor_paused == 1)
              * on (job, instance) group_left (phase) topk by (job, instance) (1, vllm_supervisor_startup_phase == 1)
          labels: {severity: page}
          annotations:
            summary: '{{ or $labels.server $labels.instance }} is starting far more slowly than usual; phase: {{ $labels.phase }}'
            description: The start has taken over three times as long as the last one.
            runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmslowstart'

        # It latches until the engine serves, since the supervisor exits after one scrape.
        - alert: VllmGaveUp
          expr: |
            ((max_over_time(vllm_supervisor_gave_up[2m]) == 1
              or (max_over_time(vllm_supervisor_gave_up[30m]) == 1 and on (job, instance) ALERTS{alertname="VllmGaveUp"}))
              unless on (job, instance) vllm_supervisor_ready == 1)
              * on (job, instance) group_left (kind)
                topk by (job, instance) (1, last_over_time(vllm_supervisor_last_fault[30m]) == 1)
          labels: {severity: page}
          annotations:
            summary: '{{ or $labels.server $labels.instance }} is down, and its supervisor gave up: {{ $labels.kind }}'
            description: No restart is expected to help until someone acts.
            runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmgaveup'

        # Even if it serves again: the machine is suspect. The second half is for a new target.
        - alert: VllmHardwareFault
          expr: |
            sum without (phase) (increase(vllm_supervisor_faults_total{kind="hardware_fault"}[1h])) > 0
              or sum without (phase) (max_over_time(vllm_supervisor_faults_total{kind="hardware_fault"}[1h]) > 0
                unless vllm_supervisor_faults_total offset 1h)
          labels: {severity: page}
          annotations:
            summary: '{{ or $labels.server $labels.instance }} has a fault in a GPU, its memory or its links'
            description: Take the machine out of service, and read its kernel log.
            runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmhardwarefault'

        # The whole ladder takes four faults. The count in a row outlasts a container.
        - alert: VllmCrashLoop
          expr: |
            (vllm_supervisor_consecutive_failures >= 5
              or sum without (kind, phase) (increase(vllm_supervisor_faults_total{kind!="bad_output"}[1h])) >= 5)
              * on (job, instance) group_left (kind) topk by (job, instance) (1, vllm_supervisor_last_fault == 1)
          labels: {severity: page}
          annotations:
            summary: '{{ or $labels.server $labels.instance }} keeps failing; last fault: {{ $labels.kind }}'
            description: Five faults in a row, or within an hour.
            runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmcrashloop'

        # Only one that has answered before. A pod that cannot be scheduled is no target at all,
        # which can be told from scaling down only when its whole job is gone.
        - alert: VllmSupervisorSilent
          expr: |
            (up == 0 and on (job, instance) last_over_time(vllm_supervisor_ready[1d]))
              or (0 * last_over_time(vllm_supervisor_ready[1h]) unless on (job) up)
          for: 5m
          labels: {severity: page}
          annotations:
            summary: '{{ or $labels.server $labels.instance }} does not answer; the supervisor or its machine is down'
            description: Prometheus cannot reach the supervisor.
            runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmsupervisorsilent'

    - name: vllm-supervisor-tickets
      rules:
        # Drills are not counted as faults.
        - alert: VllmRecovered
          expr: |
            sum without (phase) (increase(vllm_supervisor_faults_total{kind!="bad_output",phase="serving"}[1h])) > 0
              and on (job, instance) vllm_supervisor_ready == 1
          labels: {severity: ticket}
          annotations:
            summary: '{{ or $labels.server $labels.instance }} is serving again after a fault: {{ $labels.kind }}'
            description: Read the incident.
            runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmrecovered'

        # One alert per server, however many steps.
        - alert: VllmDegraded
          expr: |
            (sum without (step) (vllm_supervisor_degraded) > 0)
              * on (job, instance) group_left (kind) topk by (job, instance) (1, vllm_supervisor_last_fault == 1)
          for: 15m
          labels: {severity: ticket}
          annotations:
            summary: '{{ or $labels.server $labels.instance }} is running with slower settings; last fault: {{ $labels.kind }}'
            description: The status shows which flags differ, and why.
            runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmdegraded'

        # The gauge is for an engine that is left running, the counter for one that was restarted.
        - alert: VllmBadOutput
          expr: |
            vllm_supervisor_bad_output == 1
              or sum without (kind, phase) (increase(vllm_supervisor_faults_total{kind="bad_output"}[1h])) > 0
          labels: {severity: ticket}
          annotations:
            summary: '{{ or $labels.server $labels.instance }} has answered nonsense, most likely from NaN logits'
            description: Clients may have got wrong answers with status 200.
            runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmbadoutput'
