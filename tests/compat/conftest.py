from tests.study.conftest import cli  # noqa: F401
