from tests.process.conftest import rig  # noqa: F401
