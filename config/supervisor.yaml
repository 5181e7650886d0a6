# Use with --supervisor-config FILE. Every key is optional, and the values here are the defaults.
# A variable (VLLM_SUPERVISOR_HANG_TIMEOUT) beats this file, and a flag beats both.
# Durations take 90, 90s, 5m or 2h.
version: 1

# Where /metrics, /status, /livez and /readyz answer: by default vLLM's host, and its port + 1000.
#listen: 127.0.0.1:9000
# Holds the memory, the incidents and the control socket: by default $STATE_DIRECTORY, else
# ~/.local/state/vllm-supervisor. In a container, make it a volume.
#state-dir: /var/lib/vllm-supervisor
max-incidents: 100
# Report what it would do, and never kill a live engine, relaunch or change a flag.
observe-only: off

# Where to probe, for a script that does not show its port on the command line.
#engine-url: http://127.0.0.1:8000
# A certificate and its key in one PEM file, if the engine demands one (--ssl-cert-reqs 2).
#probe-client-cert: /etc/vllm/probe.pem
# The pause between two one-token probes.
probe-interval: 4s

# An engine is hung after this long with no answer to a probe and no other sign of progress.
hang-timeout: 60s
# A running compiler and other excuses extend that, but no further than this.
max-hang-timeout: 20m

# The most a start may take.
startup-timeout: 2h
# A start with no new output, I/O or memory growth ends sooner.
startup-stall-timeout: 15m
# Time for requests in flight to finish, on a stop or a `restart`.
drain-timeout: 40s
# From SIGTERM to SIGKILL when you stop the supervisor, on top of vLLM's --shutdown-timeout.
stop-timeout: 8s

# Restarts in a row before giving up. 0 leaves restarts to systemd or Kubernetes.
max-restarts: 10
# Serving for this long resets that count.
stable-after: 10m
# The wait before an unchanged repeat. It doubles each time, up to max-backoff.
backoff: 2s
max-backoff: 60s
# The longest wait for device memory to come back before a relaunch.
memory-timeout: 60s
# exit, or stay: keep the routes up in state failed, and try again at each interval.
on-give-up: exit
stay-retry-interval: 15m

# One rung is taken per fault, and they add up.
ladder:
  - [smaller_graphs, sync_scheduling]
  - piecewise_graphs
  - no_speculation
  - eager
# Steps that are never taken, for any fault, such as [eager, no_speculation].
forbid-steps: []
# Leave to shorten a context that does not fit, down to this.
#min-model-len: 32K
# no_speculation and eager cost throughput, so they answer only a fault this soon after a launch.
costly-steps-within: 1h
# A fault after this much serving restarts unchanged.
rare-fault-after: 24h
# After this much serving without a fault, the next start tries without the last rung.
retry-faster-after: 24h
# Local times between which a healthy engine may be restarted for that.
#retry-faster-window: 03:00-04:00

# How often a short greedy answer is checked for nonsense, and what then: report or restart.
output-check-interval: 5m
on-bad-output: report

# Take vLLM's address, and hold, replay or resume requests through a restart.
proxy: off
# How many new requests may wait, for how long, and in how much memory.
max-held: 1024
hold-timeout: 10m
proxy-buffer: 512M

# Keep a process ready that has done vLLM's imports, so that a restart skips them.
spare: off

# Gets a notice when an incident opens, and one when it ends. It is a secret: prefer the variable.
#webhook: https://chat.example/hooks/TOKEN
# Gets the diagnosis on giving up, if the file exists.
termination-log: /dev/termination-log

# console, json, or auto: console on a terminal and JSON elsewhere.
log-format: auto

# Your own rules. When a launch fails and a line of its log matches the pattern, the fault gets the
# kind, and the next launch gets the `flags` and the `env`. This one is for Qwen3-Next on Hygon's
# DCU build of vLLM, whose users report that it needs these variables.
#rules:
#  - name: hygon-dcu-qwen3-next
#    pattern: 'The expanded size of the tensor \(\d+\) must match the existing size'
#    kind: weight_mismatch
#    env:
#      VLLM_USE_NN: 0
#      TRITON_MOVE_LOAD_TOFRONT_DOT: 0
