"""Reads from vLLM's flags where it will serve, and which secrets it is given."""

from collections.abc import Mapping

from vllm_supervisor.core.command import Command
from vllm_supervisor.engines.vllm import flags
from vllm_supervisor.engines.vllm.arguments import Arguments
from vllm_supervisor.model.target import Address, Target, WireProtocol


def target_of(
    command: Command, arguments: Arguments, environ: Mapping[str, str], default: Address
) -> Target:
    cert, key = arguments.text(flags.SSL_CERTFILE), arguments.text(flags.SSL_KEYFILE)
    port = arguments.number(flags.PORT)
    return Target(
        protocol=_protocol(command, arguments),
        address=Address(
            arguments.text(flags.HOST) or default.host, default.port if port is None else port
        ),
        uds=arguments.text(flags.UDS),
        tls=cert is not None,
        # The server's own certificate is the only one at hand, and often has the right issuer.
        client_cert=(cert, key) if cert and arguments.number(flags.SSL_CERT_REQS) == 2 else None,
        api_key=arguments.text(flags.API_KEY) or command.environ_over(environ).get("VLLM_API_KEY"),
        served_name=arguments.text(flags.SERVED_MODEL_NAME),
        crashes_on_probe=_has_p2p_connector(command, arguments),
    )


def secrets_of(
    command: Command, arguments: Arguments, environ: Mapping[str, str]
) -> frozenset[str]:
    in_variables = command.secrets_in_variables(environ)
    return frozenset(secrets_among(arguments) + in_variables)


def secrets_among(arguments: Arguments) -> list[str]:
    return arguments.every_value(flags.API_KEY) + arguments.every_value(flags.HF_TOKEN)


def unprobed_ranks(arguments: Arguments, target: Target) -> list[str]:
    """Return a warning if the ranks have ports of their own."""
    warning = (
        f"with {flags.PORT_PER_RANK.name}, only {target} is probed, "
        "so a hang of another rank may go unnoticed"
    )
    return [warning] if arguments.switch(flags.PORT_PER_RANK) else []


def _has_p2p_connector(command: Command, arguments: Arguments) -> bool:
    # The name can be nested in a MultiConnector, or stand anywhere in a shell's command line.
    texts = (*command.program, *arguments.every_value(flags.KV_TRANSFER_CONFIG))
    return any("P2pNcclConnector" in text for text in texts)


def _protocol(command: Command, arguments: Arguments) -> WireProtocol:
    if arguments.switch(flags.HEADLESS):
        return WireProtocol.HEADLESS
    if arguments.switch(flags.GRPC) or command.program[-1].endswith(".grpc_server"):
        return WireProtocol.GRPC
    return WireProtocol.HTTP
