"""Describes how SGLang writes its lines, and which of them mark the progress of a launch.

A message begins with a time and the ranks of its process. It has no level, and its later lines
have no prefix. One call writes a whole traceback, so the reader need not tell the processes apart.
"""

import re

from vllm_supervisor.logs import markers
from vllm_supervisor.logs.markers import NEVER, Markers, any_marker
from vllm_supervisor.logs.records import CLOCK, LineFormat
from vllm_supervisor.model.names import StartupPhase

_RANK = r" [A-Z_]{2,10}\d{1,8}"
_HEADER = rf"\[(?:(?:\d{{4}}-)?\d\d-\d\d {CLOCK}(?:{_RANK}){{0,8}}|{CLOCK}(?:{_RANK}){{1,8}})\]"
_ARGUMENTS = r"server_args=(?:\{|ServerArgs)"
_READY = "The server is fired up"
_STARTUP_PHASES = {
    StartupPhase.CONFIGURING: _ARGUMENTS,
    StartupPhase.STARTING_ENGINE: r"Init (?:torch distributed|nccl|parallel) begin",
    StartupPhase.LOADING_WEIGHTS: r"Load weight begin",
    StartupPhase.ALLOCATING_CACHE: r"Load weight end|KV Cache is allocated|Memory pool end",
    StartupPhase.CAPTURING_GRAPHS: r"Capture [\w ]{0,40}graph begin",
    StartupPhase.STARTING_SERVER: r"max_total_num_tokens=|Dummy health check server",
}

SIGNS = any_marker(
    rf"\[(?:\d{{4}}-\d\d-\d\d )?{CLOCK}(?:{_RANK})+\]",
    r"sglang[/\\](?:srt|cli|launch_server)|sglang\.launch_server|sglang serve|sgl_kernel",
    r"server_args=|Scheduler hit an exception|Received sigquit|SIGQUIT received|mem.fraction.s",
)

LINE_FORMAT = LineFormat(
    prefix=rf"(?P<begins_message>{_HEADER})",
    header=rf"(?P<level>)(?P<source>){NEVER.pattern}",
    header_start=_HEADER,
    headerless_line=r"sglang(?: serve)?: error: ",
    client_text=any_marker(r"(Receive(?: OpenAI)?:|Finish:) obj=.*"),
    request_log_source=NEVER,
    quiet_message=any_marker(
        *_STARTUP_PHASES.values(),
        r"(?:Prefill|Decode) batch|Ignore import error|Using default chat sampling",
        _READY,
    ),
)

_START_FAILED = r"Initialization failed\. warmup error"
# In older releases, a thread of the scheduler runs the model.
_HIT_AN_EXCEPTION = (
    r"(?:Scheduler|(?:Det|T)okenizerManager|DataParallelController|TpModelWorker\w*|Multi\w+Router)"
    r" hit an exception"
)

MARKERS = Markers(
    new_launch=any_marker(_ARGUMENTS, r"usage: (?:sglang|launch_server)"),
    startup_phases={phase: any_marker(marker) for phase, marker in _STARTUP_PHASES.items()},
    # The server listens before its warm-up, which ends with the first request that succeeds.
    serving=any_marker(_READY, markers.REQUEST_SUCCEEDED),
    request_succeeded=any_marker(markers.REQUEST_SUCCEEDED),
    statistics=re.compile(
        r"Decode batch.{0,400}gen throughput \(token/s\): (?P<generation>\d+(?:\.\d*)?)"
    ),
    start_failed=any_marker(_START_FAILED),
    fatal_notice=any_marker(markers.FATAL_NOTICE, _START_FAILED, _HIT_AN_EXCEPTION),
    signalled=any_marker(markers.SIGNALLED, "SIGTERM received"),
    shutting_down=any_marker(markers.SHUTTING_DOWN),
    harmless_lead=any_marker(
        markers.HARMLESS_LEAD,
        r"Error (?:in|during|while) (?:\w+ ){0,3}(?:request|stream|chat|completion|pars)",
        r"\[http_server\] Error|Tool call parsing error|Failed to (?:load plugin|import)",
        r"Ignore import error|Traceback \(most recent call first\)",
    ),
    startup_frame=re.compile(
        r":(?:_launch_subprocesses|launch_server|prepare_server_args|__post_init__|load_model"
        r"|init_torch_distributed|init_memory_pool|init_\w*graphs?|capture|load_weights)$"
    ),
    serving_frame=any_marker(r":(?:\w*event_loop\w*|run_batch|forward_thread_func_?|handle_loop)$"),
    harmless_frame=any_marker(markers.HARMLESS_FRAME, r"entrypoints/(?:openai|anthropic)/serving"),
)


def is_routine(line: str) -> bool:
    """Say whether the line is an access log, a request log or the report of a batch."""
    return '" 200 OK' in line or " batch" in line[:120] or ": obj=" in line[:120]
