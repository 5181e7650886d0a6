# Pass this file with --supervisor-config FILE. Every key is optional. The values here are the
# defaults, except in the lines that are commented out, which are examples.
# A variable such as VLLM_SUPERVISOR_HANG_TIMEOUT overrides this file, and a flag overrides both.
# Write a duration as 90, 90s, 5m or 2h. docs/glossary.md explains the terms.
version: 1

# --- General

# Serve /metrics, /status, /livez and /readyz at this address. The default is the engine's host,
# and the engine's port plus 1000.
#listen: 127.0.0.1:9000
# Keep the history, the incidents and the control socket in this folder. In a container, make it a
# volume. The default is $STATE_DIRECTORY, or else vllm-supervisor in $XDG_STATE_HOME or
# ~/.local/state.
#state-dir: /var/lib/vllm-supervisor
# Only report faults. Never end a live engine, relaunch it or change a flag.
observe-only: off

# --- Detecting faults

# Probe the engine at this URL, if its command does not show its address.
#engine-url: http://127.0.0.1:8000
# Probe with the certificate and key in this PEM file, if the engine demands a client certificate
# (--ssl-cert-reqs 2).
#probe-client-cert: /etc/vllm/probe.pem
# Wait this long between two probes of an idle engine. A probe asks for one token.
probe-interval: 4s
# The engine counts as hung after this long with no answer to a probe and no progress.
hang-timeout: 60s
# A sign of activity, such as a running compiler, extends hang-timeout up to this.
max-hang-timeout: 20m
# A start fails if it takes longer than this.
startup-timeout: 2h
# A start fails after this long with no new output, no I/O and no memory growth.
startup-stall-timeout: 15m
# Wait this long between two checks of whether the engine gives bad output, such as "!!!!".
output-check-interval: 5m
# When the engine gives bad output, either `report` it or `restart` the engine.
on-bad-output: report

# --- Restarting and stopping

# Give up after this many restarts in a row. 0 leaves every restart to systemd or Kubernetes.
max-restarts: 10
# Reset the count of restarts in a row once the engine has served for this long.
stable-after: 10m
# Wait this long before repeating a launch that failed. The wait doubles each time.
backoff: 2s
# The backoff never grows beyond this.
max-backoff: 60s
# Before a relaunch, wait up to this long for the driver to free device memory.
memory-timeout: 60s
# After giving up, either `exit`, or `stay`: keep the routes up and try again at intervals.
on-give-up: exit
# If on-give-up is `stay`, wait this long before each new launch.
stay-retry-interval: 15m
# On a stop or a `restart`, wait up to this long for requests in flight to finish.
drain-timeout: 40s
# Wait this long from SIGTERM to SIGKILL, plus vLLM's own --shutdown-timeout.
stop-timeout: 8s

# --- Changing the engine's flags

# Try these rungs in order. Each fault adds one rung to those before it.
ladder:
  - [smaller_graphs, sync_scheduling]
  - piecewise_graphs
  - no_speculation
  - eager
# Never take these steps, for any kind of fault. An example is [eager, no_speculation].
forbid-steps: []
# If the context does not fit in memory, allow it to be shortened, to no fewer tokens than this.
#min-model-len: 32K
# no_speculation and eager cost much throughput. Take them only if the fault comes during the
# start, or this soon after the launch.
costly-steps-within: 1h
# Restart with unchanged flags if the engine had served this long before the fault.
rare-fault-after: 24h
# After this long without a fault, the next planned start tries without a cure.
retry-faster-after: 24h
# Between these local times, a healthy engine may be restarted to try without some of its steps.
#retry-faster-window: 03:00-04:00

# --- The proxy and the spare

# Listen at the engine's address, and keep requests alive through a restart.
proxy: off
# Hold at most this many new requests during a restart.
max-held: 1024
# Hold a request for at most this long in one outage.
hold-timeout: 10m
# Use at most this much memory for request bodies and for output that is held back.
proxy-buffer: 512M
# strict resumes only the streams that need no change. complete also holds back tool calls and
# structured output until they are whole, and accepts an approximate continuation.
resume: strict
# Keep a process ready that has done vLLM's imports, to shorten a restart.
spare: off

# --- Failing over; these need the proxy

# Keep a second, fully started engine. `awake` keeps it ready beside the first, and `asleep` keeps it
# in sleep mode on the same devices.
standby: off
# Set these variables for the second engine.
#standby-env: {CUDA_VISIBLE_DEVICES: 1}
# While no engine serves here, send requests to the replicas at these URLs.
#failover: [http://gpu-1:8000, http://gpu-2:8000]
# Move requests to a standby or a replica after this long with no progress. `auto` means five times
# the longest normal gap, and at least 10s. `off` means only after a fault.
failover-after: auto

# --- Several nodes

# Restart together with the other nodes of a multi-node launch, which have the same secret. It needs
# at least 16 characters.
#group-secret: the output of openssl rand -hex 16
# The first node listens for the others on this port. The default is the engine's rendezvous port
# plus 1000.
#group-port: 30501
# Wait this long for a node that a launch needs, and then exit.
group-timeout: 15m

# --- Reporting

# Keep this many incidents on disk.
max-incidents: 100
# Post a notice to this URL when an incident opens, and another when it ends. The URL is a secret,
# so it is better to set VLLM_SUPERVISOR_WEBHOOK.
#webhook: https://chat.example/hooks/TOKEN
# On giving up, write the diagnosis to this file if it exists.
termination-log: /dev/termination-log
# Write the log as `console` or `json`. `auto` means console on a terminal, and json elsewhere.
log-format: auto

# --- Site rules

# When a launch fails and a line of its log matches a rule's `pattern`, the fault gets the rule's
# `kind`, and the next launch gets its `flags` and `env`. This example is for Qwen3-Next on Hygon's
# DCU build of vLLM, whose users report that it needs these variables.
#rules:
#  - name: hygon-dcu-qwen3-next
#    pattern: 'The expanded size of the tensor \(\d+\) must match the existing size'
#    kind: weight_mismatch
#    env:
#      VLLM_USE_NN: 0
#      TRITON_MOVE_LOAD_TOFRONT_DOT: 0
