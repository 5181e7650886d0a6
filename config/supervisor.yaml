# Use with --supervisor-config FILE. Every key is optional, and the values here are the defaults.
# A variable (VLLM_SUPERVISOR_HANG_TIMEOUT) beats this file, and a flag beats both.
# Durations take 90, 90s, 5m or 2h.
version: 1

# Where /metrics, /status, /livez and /readyz answer: by default vLLM's host, and its port + 1000.
#listen: 127.0.0.1:9000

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
# From SIGTERM to SIGKILL when you stop the supervisor, on top of vLLM's --shutdown-timeout.
stop-timeout: 8s

# Restarts in a row before giving up. 0 leaves restarts to systemd or Kubernetes.
max-restarts: 10
# Serving for this long resets that count.
stable-after: 10m
# The wait before an unchanged repeat. It doubles each time, up to max-backoff.
backoff: 2s
max-backoff: 60s

# no_speculation and eager cost throughput, so they answer only a fault this soon after a launch.
costly-steps-within: 1h
# A device fault after this much serving restarts unchanged.
rare-fault-after: 24h

# console, json, or auto: console on a terminal and JSON elsewhere.
log-format: auto
