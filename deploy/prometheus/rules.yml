# After a change, run `make deploy-files`, which copies these rules into the chart and the manifests.
groups:
  - name: vllm-supervisor-availability
    rules:
      # A supervisor that has stopped answering counts as down. A target that never answered is ignored.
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

  # An alert whose labels change is a new alert, and pages again. So the kind of the fault and the
  # phase of the start are not labels here. The summaries look them up with a query.
  # In a group, the leader's alerts stand for all nodes.
  - name: vllm-supervisor-pages
    rules:
      # A normal restart takes about as long as the last start. The first start cannot fire this
      # alert, because unready_seconds is 0 until the engine has served.
      - alert: VllmDown
        expr: |
          vllm_supervisor_unready_seconds > 300 + 2 * vllm_supervisor_usual_start_seconds
            unless vllm_supervisor_paused == 1
            unless vllm_supervisor_group_follower == 1
        labels: {severity: page}
        annotations:
          summary: >-
            {{ or $labels.server $labels.instance }} has been down for longer than a restart should take; last fault:
            {{ range printf "topk(1, last_over_time(vllm_supervisor_last_fault{job=%q,instance=%q}[30m]) == 1)" $labels.job $labels.instance | query }}{{ .Labels.kind }}{{ end }}
          description: The engine has been down for five minutes longer than twice its usual start-up time.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmdown'

      # The ten minutes allow for a cold compile. The first start cannot fire this alert, because
      # usual_start_seconds is still 0.
      - alert: VllmSlowStart
        expr: |
          vllm_supervisor_starting_seconds > 600 + 3 * (vllm_supervisor_usual_start_seconds > 0)
            unless vllm_supervisor_paused == 1
            unless vllm_supervisor_group_follower == 1
        labels: {severity: page}
        annotations:
          summary: >-
            {{ or $labels.server $labels.instance }} is starting far more slowly than usual; phase:
            {{ range printf "topk(1, vllm_supervisor_startup_phase{job=%q,instance=%q} == 1)" $labels.job $labels.instance | query }}{{ .Labels.phase }}{{ end }}
          description: The current start has taken ten minutes longer than three times the last cold start.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmslowstart'

      # This covers the first start, which the two alerts above leave out. Two hours is the default of
      # startup-timeout. The time adds up over all launches, and over the waits between them.
      - alert: VllmNeverServed
        expr: |
          vllm_supervisor_ready == 0 and vllm_supervisor_unready_seconds == 0
            unless vllm_supervisor_paused == 1
            unless vllm_supervisor_group_follower == 1
        for: 2h
        labels: {severity: page}
        annotations:
          summary: >-
            {{ or $labels.server $labels.instance }} has not finished its first start in two hours; phase:
            {{ range printf "topk(1, vllm_supervisor_startup_phase{job=%q,instance=%q} == 1)" $labels.job $labels.instance | query }}{{ .Labels.phase }}{{ else }}none{{ end }}
          description: The engine has never served with this command.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmneverserved'

      # A follower fires this alert only for its leader, which cannot do so itself.
      - alert: VllmNodeMissing
        expr: |
          max without (rank) (vllm_supervisor_group_node_missing{rank="0"}
              or vllm_supervisor_group_node_missing unless on (job, instance) vllm_supervisor_group_follower == 1) == 1
            and vllm_supervisor_ready == 0
            unless vllm_supervisor_paused == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: >-
            {{ or $labels.server $labels.instance }} cannot launch, because it waits for
            {{- range printf "vllm_supervisor_group_node_missing{job=%q,instance=%q} == 1" $labels.job $labels.instance | query | sortByLabel "rank" }} node {{ .Labels.rank }}{{ end }}
          description: Run `vllm-supervisor status` to see each node's host and its problem.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmnodemissing'

      # The supervisor exits after one scrape, so the alert keeps itself firing for 30 minutes, or
      # until the engine serves.
      - alert: VllmGaveUp
        expr: |
          (max_over_time(vllm_supervisor_gave_up[2m]) == 1
            or (max_over_time(vllm_supervisor_gave_up[30m]) == 1 and on (job, instance) ALERTS{alertname="VllmGaveUp"}))
            unless on (job, instance) vllm_supervisor_ready == 1
        labels: {severity: page}
        annotations:
          summary: >-
            {{ or $labels.server $labels.instance }} is down, and its supervisor gave up:
            {{ range printf "topk(1, last_over_time(vllm_supervisor_last_fault{job=%q,instance=%q}[30m]) == 1)" $labels.job $labels.instance | query }}{{ .Labels.kind }}{{ end }}
          description: Another restart is not expected to help. Read the diagnosis at the end of the log, and fix the cause.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmgaveup'

      # This fires even if the engine serves again, because the hardware cannot be trusted. The second
      # half of the expression covers a target that had the fault before its first scrape.
      - alert: VllmHardwareFault
        expr: |
          sum without (kind, phase) (increase(vllm_supervisor_faults_total{kind="hardware_fault"}[1h])) > 0
            or sum without (kind, phase) (max_over_time(vllm_supervisor_faults_total{kind="hardware_fault"}[1h]) > 0
              unless vllm_supervisor_faults_total offset 1h)
        labels: {severity: page}
        annotations:
          summary: '{{ or $labels.server $labels.instance }} has a fault in a GPU, its memory or its links'
          description: Take the machine out of service, and read its kernel log.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmhardwarefault'

      # The whole ladder takes four faults, so the alert fires at five. consecutive_failures is stored
      # on disk, so it survives a restart of the container.
      - alert: VllmCrashLoop
        expr: |
          vllm_supervisor_consecutive_failures >= 5
            or sum without (kind, phase) (increase(vllm_supervisor_faults_total{kind!="bad_output"}[1h])) >= 5
        labels: {severity: page}
        annotations:
          summary: >-
            {{ or $labels.server $labels.instance }} keeps failing; last fault:
            {{ range printf "topk(1, last_over_time(vllm_supervisor_last_fault{job=%q,instance=%q}[30m]) == 1)" $labels.job $labels.instance | query }}{{ .Labels.kind }}{{ end }}
          description: The engine has failed five times in a row, or five times in one hour.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmcrashloop'

      # This fires only for a supervisor that has answered before. A pod that cannot be scheduled has
      # no target, just like a pod that was scaled away. So a missing target fires the alert only
      # if all targets of its job are missing.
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
          description: Nothing is urgent. Run `vllm-supervisor incidents last` to see the cause.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmrecovered'

      # The sum gives one alert for each server, however many steps it has.
      - alert: VllmDegraded
        expr: |
          sum without (step) (vllm_supervisor_degraded) > 0
            unless vllm_supervisor_group_follower == 1
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: >-
            {{ or $labels.server $labels.instance }} is running with safer flags, which may be slower; last fault:
            {{ range printf "topk(1, last_over_time(vllm_supervisor_last_fault{job=%q,instance=%q}[30m]) == 1)" $labels.job $labels.instance | query }}{{ .Labels.kind }}{{ end }}
          description: Run `vllm-supervisor status` to see which flags differ from yours, and why.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmdegraded'

      - alert: VllmLoraMissing
        expr: vllm_supervisor_missing_loras > 0
        labels: {severity: ticket}
        annotations:
          summary: '{{ or $labels.server $labels.instance }} lacks {{ $value }} of its LoRA adapters since a restart'
          description: Requests for those adapters get HTTP status 404.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmloramissing'

      # A standby is renewed only after the engine has served for up to ten minutes, and must then start.
      - alert: VllmStandbyMissing
        expr: |
          sum without (state) (vllm_supervisor_standby_state{state=~"none|starting"}) == 1
            and on (job, instance) vllm_supervisor_ready == 1
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: '{{ or $labels.server $labels.instance }} has no standby, so the next fault would take a whole restart'
          description: Run `vllm-supervisor status` to see why.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmstandbymissing'

      - alert: VllmNodeUnreachable
        expr: |
          vllm_supervisor_group_node_missing == 1
            and on (job, instance) vllm_supervisor_ready == 1
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: '{{ or $labels.server $labels.instance }} serves, but has no link to the supervisor of node {{ $labels.rank }}'
          description: After the next fault, the group could not restart.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmnodeunreachable'

      # The gauge covers an engine that is still running. The counter covers one that was restarted.
      - alert: VllmBadOutput
        expr: |
          vllm_supervisor_bad_output == 1
            or sum without (kind, phase) (increase(vllm_supervisor_faults_total{kind="bad_output"}[1h])) > 0
        labels: {severity: ticket}
        annotations:
          summary: '{{ or $labels.server $labels.instance }} has given bad output, most likely because of NaN logits'
          description: Clients may have received useless answers with HTTP status 200.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmbadoutput'

      - alert: VllmRequestsRefused
        expr: vllm_supervisor_refusals > 0
        labels: {severity: ticket}
        annotations:
          summary: '{{ or $labels.server $labels.instance }} refuses a request that crashes its engine'
          description: That request, and every identical one, gets HTTP status 422.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmrequestsrefused'

      # A headless node and a gRPC server are never probed, and no operator can change that. The last
      # line leaves them out.
      - alert: VllmHangsUndetected
        expr: |
          vllm_supervisor_probe_exercises_model == 0 and vllm_supervisor_ready == 1
            and sum without (outcome) (vllm_supervisor_probes_total) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: '{{ or $labels.server $labels.instance }} serves, but its probes do not run the model'
          description: A hang would not be detected. Run `vllm-supervisor status` to see why.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmhangsundetected'

      - alert: VllmCordoned
        expr: vllm_supervisor_cordoned == 1
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: '{{ or $labels.server $labels.instance }} has been cordoned for over an hour'
          description: Load balancers send it no requests until someone runs `vllm-supervisor uncordon`.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmcordoned'

      # A pause with a deadline ends by itself, so it gets three more hours. Without a deadline, the
      # remaining time is NaN, which fails the comparison.
      - alert: VllmPaused
        expr: |
          vllm_supervisor_paused == 1
            unless (vllm_supervisor_pause_remaining_seconds >= 0 unless vllm_supervisor_paused offset 3h == 1)
            unless vllm_supervisor_group_follower == 1
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: '{{ or $labels.server $labels.instance }} has been paused for a long time'
          description: The engine is not restarted after a fault until the pause ends.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmpaused'

      - alert: VllmReloadRolledBack
        expr: sum without (outcome) (increase(vllm_supervisor_reloads_total{outcome="rolled_back"}[1h])) > 0
        labels: {severity: ticket}
        annotations:
          summary: '{{ or $labels.server $labels.instance }} has rolled back a reload'
          description: The new launch did not serve, so the supervisor went back to the last good arguments.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmreloadrolledback'

      - alert: VllmCommandDiffers
        expr: vllm_supervisor_command_differs == 1
        for: 2h
        labels: {severity: ticket}
        annotations:
          summary: '{{ or $labels.server $labels.instance }} would run something else after a restart of its supervisor'
          description: Run `vllm-supervisor status` to see the difference.
          runbook_url: '{{ or $externalLabels.vllm_supervisor_docs "docs" }}/runbook.md#vllmcommanddiffers'
