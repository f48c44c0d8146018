"""Import `tiny` from here to run a module's or a folder's tests on the kernels that we recommend."""

import pytest


@pytest.fixture(scope="session")
def tiny(export_of):
    """Native where they are built, and otherwise stock."""
    return export_of("qwen3", "--precision", "int8")
