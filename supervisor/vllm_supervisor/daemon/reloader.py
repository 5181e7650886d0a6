"""Takes the operator's reloads, checks them, and keeps the spec of each revision that is in use."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

from vllm_supervisor.admin.reload_request import ReloadRequest
from vllm_supervisor.core.machine.events import AdminCommand
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.service import reloading
from vllm_supervisor.core.service.events import CancelReloadAsked, ReloadAsked
from vllm_supervisor.core.setup import FIRST_REVISION, Setup
from vllm_supervisor.daemon import identity, reload_checks
from vllm_supervisor.daemon.invocation import Invocation
from vllm_supervisor.daemon.spec import ServiceSpec, prepare
from vllm_supervisor.logs.explain import without_secrets
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.names import ReloadState
from vllm_supervisor.model.records import Diagnosis
from vllm_supervisor.process.children import Children
from vllm_supervisor.report.reload import CommandStatus
from vllm_supervisor.report.store import StatusStore
from vllm_supervisor.storage.key import Key
from vllm_supervisor.util import tasks
from vllm_supervisor.util.log import log
from vllm_supervisor.util.tasks import errors_logged
from vllm_supervisor.util.waiting import in_thread, until, within

_READ_TIMEOUT = 30.0
_LOOK_AT_FILES_EVERY = 5.0


class Revision(NamedTuple):
    spec: ServiceSpec
    key: Key | None
    file_digests: dict[str, str | None]
    """The config files as they were when the spec was made."""


class _RefusedError(Exception):
    def __init__(self, detail: str, diagnosis: Diagnosis | None = None) -> None:
        super().__init__(detail)
        self.diagnosis = diagnosis


class Reloader:
    def __init__(
        self,
        first: Revision,
        status: StatusStore,
        children: Children,
        has_room: Callable[[], Awaitable[bool]],
        run_command: Callable[[AdminCommand], Awaitable[str | None]],
    ) -> None:
        self.revisions = {FIRST_REVISION: first}
        self._status = status
        self._children = children
        self._has_room = has_room
        self._run_command = run_command
        self._on_restart = self._with_known_secrets = first.spec.invocation
        """Only an invocation that could be read may be shown, since its secrets are known."""
        self._changed_files: tuple[str, ...] = ()
        self._checking: asyncio.Task[None] | None = None

    @property
    def current(self) -> Revision:
        return self.revisions[self._status.service.setup.revision]

    def begin(self, request: ReloadRequest) -> str | None:
        """Return None if the checks have begun, or else the reason why not."""
        spec, reloads = self.current.spec, self._status.reloads
        has_arguments = spec.adapter.model_identity(spec.command) is not None
        wanted = spec.invocation.changed_by(request, spec.command.program if has_arguments else ())
        if request.environ is not None:  # The service manager has these now, whatever happens here.
            self._on_restart = wanted
        if why := reloading.rejection_reason(self._status.service):
            return why
        if reloads.is_running:
            return reloading.IN_PROGRESS
        reloads.begin()
        self._checking = tasks.start("the reload", partial(self._run, wanted, request.force))
        return None

    async def cancel(self) -> str | None:
        reloads = self._status.reloads
        if not (self._checking and reloads.latest and reloads.latest.state is ReloadState.CHECKING):
            return await self._run_command(CancelReloadAsked())
        self._checking.cancel()
        reloads.note(ReloadState.CANCELLED, "the reload is cancelled; nothing was stopped")
        return None

    def command_status(self) -> CommandStatus:
        spec, other = self.current.spec, self._on_restart
        differs = spec.invocation != other or bool(self._changed_files)
        lines = [each.text(spec.secrets) for each in (spec.invocation, other)]
        if other != spec.invocation and other is not self._with_known_secrets:
            lines[1] = "the arguments of the latest `reload --replace-all`"
        running, on_restart = (None, None) if lines[0] == lines[1] else lines
        return CommandStatus(differs, running, on_restart, self._changed_files)

    async def watch_files(self) -> NoReturn:
        while True:
            await asyncio.sleep(_LOOK_AT_FILES_EVERY)
            if read := self.current.file_digests:
                now = await in_thread(partial(identity.digests_of, read))
                if read is self.current.file_digests:
                    self._changed_files = tuple(path for path in read if now[path] != read[path])

    def note_new_setup(self) -> None:
        self._changed_files = ()

    async def _run(self, invocation: Invocation, force: bool) -> None:
        detail, diagnosis = "the supervisor failed while it checked the reload", None
        with errors_logged("the check of a reload failed"):
            try:
                await self._switch(await self._check(invocation, force))
                return
            except UsageError as error:
                detail = str(error)
            except _RefusedError as error:
                detail, diagnosis = str(error), error.diagnosis
        detail = f"the reload is refused, and nothing was stopped: {detail}"
        self._status.reloads.note(ReloadState.REFUSED, detail, diagnosis)
        cause = f". The cause: {diagnosis.root_cause}" if diagnosis else ""
        log.warning("reload_refused", detail=detail + cause)

    async def _check(self, invocation: Invocation, force: bool) -> ReloadAsked:
        if (found := await within(_READ_TIMEOUT, in_thread(partial(_read, invocation)))) is None:
            raise _RefusedError("the disk does not answer")
        (new, model), old, service = found, self.current, self._status.service
        old.spec.secrets.update(new.spec.secrets)
        if invocation is self._on_restart:
            self._with_known_secrets = invocation
        if pipe := next((path for path, digest in new.file_digests.items() if not digest), None):
            raise _RefusedError(f"{pipe} is not a regular file, so it cannot be read again")
        reload_checks.refuse_fixed_changes(old.spec, new.spec)
        spec = replace(new.spec, secrets=old.spec.secrets, folder=old.spec.folder)
        # A launch reports its model only once it serves.
        is_same_model = bool(model) and (service.active is None or model == service.active.model)
        needs_launch = not (is_same_model and reload_checks.launches_alike(old.spec, spec))
        if needs_launch and service.group:
            raise _RefusedError(reloading.NOT_IN_A_GROUP)
        if needs_launch and not force:
            await self._refuse_what_would_fail(spec)
        for warning in (each for each in spec.warnings if each not in old.spec.warnings):
            log.warning("caveat", detail=warning)

        number = max(self.revisions) + 1
        self._forget_unused()
        self.revisions[number] = new._replace(spec=spec)
        return ReloadAsked(
            Setup(spec.settings, spec.command, History(), number),
            keeps_history=bool(new.key and old.key and not new.key.changes_since(old.key)),
            needs_launch=needs_launch,
            has_room=needs_launch and await self._has_room(),
            changed_settings=reload_checks.changed_settings(old.spec, spec),
        )

    async def _refuse_what_would_fail(self, spec: ServiceSpec) -> None:
        if problem := await reload_checks.find_problem(spec, self._children):
            detail = "the new launch would fail. To try it anyway, add --force"
            raise _RefusedError(detail, without_secrets(problem, spec.secrets))

    async def _switch(self, event: ReloadAsked) -> None:
        await until(lambda: not reloading.must_wait(self._status.service))
        self._checking = None  # From here on, only the state machine can cancel it.
        if why := await self._run_command(event):
            raise _RefusedError(why)

    def _forget_unused(self) -> None:
        service = self._status.service
        in_use = {service.setup.revision, *(engine.revision for engine in service.engines)}
        self.revisions = {n: revision for n, revision in self.revisions.items() if n in in_use}


def _read(invocation: Invocation) -> tuple[Revision, str]:
    spec = prepare(invocation)
    revision = Revision(spec, identity.history_key(spec), identity.digests_of(spec.config_files))
    return revision, identity.model_identity(spec)
