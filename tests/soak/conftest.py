from tests.process.conftest import rig  # noqa: F401
from tests.proxy.conftest import site  # noqa: F401
from tests.real_vllm.conftest import real_server, vllm_python  # noqa: F401
