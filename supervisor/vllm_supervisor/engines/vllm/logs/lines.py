"""Describes how vLLM writes its lines, and which of them mark the progress of a launch."""

import re

from vllm_supervisor.logs import markers
from vllm_supervisor.logs.markers import Markers, any_marker
from vllm_supervisor.logs.records import CLOCK, LEVELS, LineFormat
from vllm_supervisor.model.names import StartupPhase

SIGNS = any_marker(
    rf"(?:{LEVELS}) \d\d-\d\d {CLOCK} ",
    r"vllm[/\\](?:v1|engine|entrypoints|executor|worker)|vllm serve|EngineCore|APIServer",
)

LINE_FORMAT = LineFormat(
    prefix=r"\[Stage-\d+\]",  # vLLM-Omni prints this.
    header=rf"(?P<level>{LEVELS}) \d\d-\d\d {CLOCK} \[?(?P<source>[\w./-]{{1,200}}:\d+)\] ?",
    header_start=rf"(?:{LEVELS}) \d\d-\d\d {CLOCK} ",
    headerless_line=r"vllm(?: serve)?: error: ",
    client_text=any_marker(r"(Error with model) (?:.{0,2000}?code=\d{3}\)?|.*)"),
    request_log_source=any_marker(r"(?:^|/)(?:request_)?logger\.py:"),
)

_START_FAILED = r"(?:EngineCore|WorkerProc) failed to start"
_SERVING_FAILED = (
    r"EngineCore (?:encountered a fatal error|hit an exception)|AsyncLLM output_handler failed"
    r"|Engine background task failed|\w*Engine is already dead"
    r"|Dumping (?:input data|scheduler output)"
)
# vLLM logs this, for example, when a LoRA adapter fails to load.
_CALL_FAILED = r"Invocation of \w+ method failed"

MARKERS = Markers(
    new_launch=any_marker(
        r"vLLM API server version|[▄▀█ ]+version \d|non-default args|usage: \S*vllm"
    ),
    startup_phases={
        StartupPhase.CONFIGURING: any_marker("non-default args|Resolved architecture"),
        StartupPhase.STARTING_ENGINE: any_marker(r"Initializing an? (?:V\d )?LLM engine"),
        StartupPhase.LOADING_WEIGHTS: any_marker(
            r"Starting to load model|Loading (?:model from|\w+ checkpoint)"
        ),
        StartupPhase.COMPILING: any_marker(
            "Using cache directory|Dynamo bytecode transform|Directly load"
        ),
        StartupPhase.ALLOCATING_CACHE: any_marker(
            r"Available KV cache memory|\w+ KV cache size|# GPU blocks"
        ),
        StartupPhase.CAPTURING_GRAPHS: any_marker("Capturing (?:CUDA |ACL |cuda)graph"),
        StartupPhase.STARTING_SERVER: any_marker(r"init engine \(|Starting vLLM (?:API )?server"),
    },
    serving=any_marker(markers.SERVING),
    request_succeeded=any_marker(markers.REQUEST_SUCCEEDED),
    statistics=re.compile(
        r"(?:Engine (?P<engine>\d{1,4}): |\d+ Engines Aggregated: )?"
        r"Avg prompt throughput: (?P<prompt>\d+(?:\.\d*)?) tokens/s, "
        r"Avg generation throughput: (?P<generation>\d+(?:\.\d*)?) tokens/s"
        r"(?:, Running: (?P<running>\d+))?"
    ),
    waiting_for_workers=any_marker("No available shared memory broadcast block found"),
    start_failed=any_marker(_START_FAILED),
    serving_failed=any_marker(_SERVING_FAILED),
    fatal_notice=any_marker(
        markers.FATAL_NOTICE,
        _START_FAILED,
        _SERVING_FAILED,
        r"WorkerProc (?:hit an exception|failed)|Exception in worker |Error executing method",
    ),
    dies_once=any_marker(r"EngineCore (?:failed to start|encountered a fatal error)"),
    engine_dead=any_marker(r"[\w.]*EngineDeadError|Engine core proc \S+ died unexpectedly"),
    quiet_failure=any_marker("exited unexpectedly"),
    quotes_worker=any_marker(r"\w+: Worker failed with error"),
    call_failed=any_marker(_CALL_FAILED),
    state_dump=any_marker("Dumping"),
    signalled=any_marker(
        markers.SIGNALLED,
        r"(?:\[shutdown\] )?API server: shutdown triggered|.{0,60}received signal=SIGINT",
    ),
    shutting_down=any_marker(
        markers.SHUTTING_DOWN,
        r"Shutting down FastAPI HTTP server\.$|.{0,60}received signal=SIGTERM",
    ),
    harmless_lead=any_marker(
        markers.HARMLESS_LEAD,
        _CALL_FAILED,
        r"Error (?:in|during|while|with) (?:\w+ ){0,3}"
        r"(?:stream|preprocessing|chat|completion|model$|tool|extracting|applying|request)",
        r"An error occurred in `transformers` while applying",
        r"Failed to (?:advance FSM|compile.*grammar)",
        r"Failed to load plugin|Error saving model info cache",
        r"Unexpected error (?:pre-?processing|during chat)|Failed to import Triton kernels",
        r"Error retrieving (?:safetensors|file list)|Exception in thread .*usage",
    ),
    fatal_source=re.compile(
        r"(?:core|executor\w*|engine|registry|worker_base|worker_utils|async_llm|launcher"
        r"|api_server)(?:\.py:|$)"
    ),
    request_source=any_marker(
        r"serving\w*\.py|tool_parser|chat_utils|structured_output|server_utils"
    ),
    startup_frame=re.compile(
        r":(?:load_model|init_device|determine_available_memory|compile_or_warm_up_model"
        r"|_initialize_kv_caches|create_engine_config|build_async_engine_client\w*|setup_server"
        r"|profile_run|capture_model|load_weights|_init_executor|init_process_group|init_worker\w*"
        r"|wait_for_engine_startup|startup_handshake|from_vllm_config|from_engine_args)$"
    ),
    serving_frame=any_marker(
        r":(?:run_busy_loop|output_handler|step|step_with_batch_queue|execute_model|sample_tokens)$"
    ),
    harmless_frame=any_marker(
        markers.HARMLESS_FRAME,
        # A module's or a class's own code runs at the import, and not for a request.
        r"/serving\w*\.py:(?!__init__|init|<module>|[A-Z])|tool_parsers/|usage_lib\.py",
    ),
    fatal_frontend_frame=any_marker(":output_handler$"),
    frontend_process=any_marker("(?i)^apiserver"),
    engine_process=any_marker("Worker|Engine"),
    worker_process=any_marker("Worker"),
)


def is_routine(line: str) -> bool:
    """Say whether the line is an access log, a request log or an ordinary message."""
    if '" 200 OK' in line or "logger.py:" in line:
        return True
    if not ("INFO" in line or "WARNING" in line or "DEBUG" in line):
        return False
    # These fragments find errors, faults, `non-default args`, shutdowns, deaths and stalls.
    return not (
        "rror" in line or "ERROR" in line or "ault" in line or "hut" in line or "version" in line
        or "signal" in line or "unexpectedly" in line or "broadcast" in line
        or ("generation throughput: 0.0" in line and "Running: 0 " not in line)
    )  # fmt: skip
