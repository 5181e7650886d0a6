"""Puts a real vLLM through five faults under each supervisor, and times the way back.

It prints the tables of docs/benchmark.md and rewrites their chart. A whole run takes 85 minutes.
"""

import argparse
import asyncio
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import psutil

from bench import contenders, group, processes, report
from bench.clients import Clients, tokens_per_second
from bench.contenders import Contender
from bench.results import Results, Trial
from bench.server import Server
from tests.real_vllm import broken_models

CHART = Path(__file__).parents[1] / "docs/benchmark.svg"
IDLE_SECONDS, STREAMS_TIMED, TOKENS_BEFORE_THE_FAULT = 30, 5, 40


def _worker(server: Server) -> psutil.Process:
    return next(process for process in server.engine() if process.name().startswith("VLLM::Worker"))


# Each finds its victim and returns the blow, so that the search is not timed.
HEADLINE, FROZEN = "Worker killed", "Worker frozen"
FAULTS: dict[str, Callable[[Server], Callable[[], None]]] = {
    HEADLINE: lambda server: _worker(server).kill,
    "API server killed": lambda server: server.engine()[0].kill,
    FROZEN: lambda server: _worker(server).suspend,
    "CUDA error that only eager cures": lambda server: server.cuda_fault.touch,
}
UNLOADABLE = "Checkpoint that can never load"


class Bench:
    def __init__(self, contender: Contender, results: Results, dtype: str | None = None) -> None:
        """With a dtype, only the recovery is timed, and neither the speed nor the idle cost."""
        self._contender = contender
        self._dtype = dtype
        self._results = results
        self._server: Server | None = None

    def repeat(self, fault: str, times: int) -> None:
        for _ in range(times):
            if not self.try_fault(fault).next_token:
                break

    def try_fault(self, fault: str) -> Trial:
        server = self._server or self._start()
        if fault == HEADLINE and self._contender.has_spare:
            self._time_streams("cold")
        trial = self._record(fault, asyncio.run(self._strike(server, FAULTS[fault](server))))
        if trial.next_token and not self._contender.fails_over:
            server.await_ready()
            if fault == HEADLINE and not (self._contender.is_stand_in or self._dtype):
                self._time_streams("from the spare" if self._contender.has_spare else "cold")
        # Ours remembers faults, and the others have nothing to forget.
        if not trial.next_token or self._contender.is_ours:
            self.close()
        return trial

    def try_unloadable(self, model: Path) -> None:
        self.close()
        began = time.monotonic()
        with closing(Server(self._contender, str(model))) as server:
            self._record(UNLOADABLE, asyncio.run(self._follow(server, began, [], [])))

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None

    def _start(self) -> Server:
        self._server = server = Server(self._contender, dtype=self._dtype or "auto")
        if delay := server.await_ready():
            self._results.spare_delays.append(delay)
        is_measured = self._contender.is_stand_in or self._contender.name in self._results.costs
        if not (is_measured or self._dtype):
            self._results.costs |= server.idle_costs(IDLE_SECONDS)
        return server

    def _time_streams(self, how: str) -> None:
        rates = [asyncio.run(tokens_per_second()) for _ in range(1 + STREAMS_TIMED)]
        self._results.rates[f"{self._contender.name}, {how}"] += rates[1:]

    async def _strike(self, server: Server, blow: Callable[[], None]) -> Trial:
        clients, engine = Clients(), server.engine()
        if not await self._within_window(lambda: len(clients.tokens) >= TOKENS_BEFORE_THE_FAULT):
            sys.exit("the engine does not answer")
        began = time.monotonic()
        blow()
        trial = await self._follow(server, began, clients.tokens, engine)
        await clients.finish(self._results.window if trial.next_token else 0)
        if trial.next_token:
            processes.kill(processes.alive(engine))
        return trial._replace(lost=clients.lost)

    async def _follow(
        self, server: Server, began: float, tokens: list[float], engine: list[psutil.Process]
    ) -> Trial:
        def first(moments: Sequence[float], after: float | None) -> float | None:
            since = (moment - began for moment in moments)
            return None if after is None else next((s for s in since if s > after), None)

        def relaunched() -> float | None:
            return first(server.launches, after=first(server.detections, after=0))

        def replaced() -> float | None:
            """Tokens from before this moment were already on their way."""
            return first(server.detections, after=0) if self._contender.fails_over else relaunched()

        await self._within_window(lambda: first(tokens, replaced()) or server.has_stopped)
        next_token = first(tokens, replaced())
        if self._contender.fails_over:
            await self._within_window(relaunched)
        return Trial(
            detected=first(server.detections, after=0),
            relaunched=relaunched(),
            next_token=next_token,
            stopped=time.monotonic() - began if server.has_stopped else None,
            lost=0,
            left=len(processes.alive(engine)) if relaunched() or server.has_stopped else 0,
            wasted=sum(moment > began for moment in server.launches) - bool(next_token),
        )

    async def _within_window(self, condition: Callable[[], object]) -> bool:
        deadline = time.monotonic() + self._results.window
        while not (is_met := bool(condition())) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return is_met

    def _record(self, fault: str, trial: Trial) -> Trial:
        self._results.trials[fault, self._contender.name].append(trial)
        print(f"{self._contender.name}, {fault}: {trial}", file=sys.stderr)
        return trial


def restarts(options: argparse.Namespace, faults: list[str]) -> None:
    results = Results(options.window)
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        unloadable = broken_models.mlx_style(Path(folder, "model"))
        for contender in contenders.ALL[: 1 + options.peers]:
            with closing(Bench(contender, results)) as bench:
                for fault in faults:
                    if fault == UNLOADABLE:
                        bench.try_unloadable(unloadable)
                    else:
                        bench.repeat(fault, (options.repeats or 3) if fault == HEADLINE else 1)
    print(*report.tables(results), sep="\n")
    if not options.only and 1 + options.peers >= len(contenders.ALL):
        CHART.write_text(report.chart(results))


def failovers(options: argparse.Namespace, faults: list[str]) -> None:
    results = Results(options.window)
    for contender in contenders.FAILOVER:
        with closing(Bench(contender, results, options.dtype)) as bench:
            if HEADLINE in faults:
                bench.repeat(HEADLINE, options.repeats or 5)
            if FROZEN in faults and contender.fails_over:
                bench.repeat(FROZEN, 1)
    print("", *report.recovery_table(results, digits=2), sep="\n")


def groups(options: argparse.Namespace, faults: list[str]) -> None:
    if HEADLINE in faults:
        print("", *group.table(options.repeats or 3, options.window), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--part", choices=["restarts", "failovers", "groups"], help="run only this part"
    )
    parser.add_argument("--window", type=float, default=120, help="seconds until 'never'")
    parser.add_argument("--repeats", type=int, help="how often the worker is killed")
    parser.add_argument("--only", default="", help="words of one fault; leaves the chart alone")
    parser.add_argument("--peers", type=int, default=3, help="how many of the peers to restart")
    parser.add_argument("--dtype", default="float32", help="of the engines in the failovers")
    options = parser.parse_args()
    faults = [fault for fault in (*FAULTS, UNLOADABLE) if options.only.lower() in fault.lower()]
    if not faults:
        parser.error(f"the faults are: {'; '.join([*FAULTS, UNLOADABLE])}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for part in (restarts, failovers, groups):
        if options.part in {None, part.__name__}:
            part(options, faults)


if __name__ == "__main__":
    main()
