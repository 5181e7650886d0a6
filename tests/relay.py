"""Takes a stream through engines that die, as the proxy does, but with no sockets and no loop."""

import json
import sys
from pathlib import Path

from vllm_supervisor.engines.openai import requests
from vllm_supervisor.engines.vllm.server import VllmServer
from vllm_supervisor.proxy.core.errors import RefusalError, cannot_continue
from vllm_supervisor.proxy.core.streams import ReplyReader, SeamError

sys.path.append(str(Path(__file__).with_name("fake_vllm")))
import protocols

STRICT, COMPLETE = VllmServer(), VllmServer(is_complete=True)


def finished(coroutine):
    """Return the result of a coroutine that never waits."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("it has waited")


class Relay:
    def __init__(self, route, body, server=STRICT, **engine):
        self.route, self.engine = route, engine
        self.info, self.stream = requests.read("POST", route, json.dumps(body).encode(), server)
        self.sent, self.out = [], b""
        self.reply_bytes = 0

    async def post(self, route, body):
        answer = protocols.whole_answer(route, json.loads(body), **self.engine)
        return 200, json.dumps(answer).encode()

    def subrequests(self):
        subrequests = finished(self.stream.subrequests(self.post))
        self.sent += (json.loads(subrequest.body) for subrequest in subrequests)
        return subrequests

    def run(self, *cuts):
        """Each engine but the last dies after it has sent so many bytes. Return the client's."""
        try:
            for cut in [*cuts, None]:
                if self.ask_engine(cut) or self.stream.is_whole:
                    return self.out + self.stream.ending()
                if self.stream.has_shown and (why := self.stream.why_not_resumable):
                    raise cannot_continue(why)
        except RefusalError as refusal:
            return self.out + self.stream.error_events(refusal)
        raise AssertionError("the last engine's stream did not end it")

    def ask_engine(self, cut):
        while True:
            try:
                is_done = self._relay(self.subrequests(), cut)
            except SeamError:
                self.stream.rewind()
                continue
            if not is_done:
                self.stream.rewind()
            return is_done

    def _relay(self, subrequests, cut):
        for number, (body, codec, route, _) in enumerate(subrequests):
            name = "reply" * (len(self.sent) + number)
            events = protocols.events(route or self.route, json.loads(body), name, **self.engine)
            reply, reader = b"".join(events)[:cut], ReplyReader(codec)
            self.reply_bytes += len(reply)
            self.out += reader.feed(reply)
            while reader.doubt:
                self.out += reader.accept()
        return all(subrequest.codec.is_done for subrequest in subrequests)
