from contextlib import ExitStack

import aiohttp
import pytest

from tests.group.nodes import Group
from tests.proxy.conftest import many_descriptors  # noqa: F401
from tests.rig import Rig


@pytest.fixture
async def new_group():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        with ExitStack() as stack:

            def new(size, network=None):
                rigs = [stack.enter_context(Rig(fork=network is None)) for _ in range(size)]
                return Group(rigs, session, network)

            yield new


@pytest.fixture
def pair(new_group):
    return new_group(2)
