import shutil
from pathlib import Path

import pytest


def unpacked(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp(name)
    shutil.unpack_archive(Path(__file__).with_name(f"{name}.zip"), folder)
    return folder


@pytest.fixture(scope="module")
def format1(tmp_path_factory):
    return unpacked(tmp_path_factory, "format1")


@pytest.fixture(scope="module")
def format2(tmp_path_factory):
    return unpacked(tmp_path_factory, "format2")


@pytest.fixture(scope="module")
def format4(tmp_path_factory):
    return unpacked(tmp_path_factory, "format4")
