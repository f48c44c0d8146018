import dataclasses
import shutil

import onnx
import pytest

from qwen_runtime.for_export import style_entry
from qwen_runtime.format.modelfile import read_metadata
from recommended import tiny as tiny


@pytest.fixture
def changed(tmp_path_factory):
    """A copy of an export, with other metadata."""

    def copy(path, **changes):
        target = shutil.copytree(path.parent, tmp_path_factory.mktemp("changed"), dirs_exist_ok=True) / path.name
        metadata = dataclasses.replace(read_metadata(path), **changes)
        if "chat_template" in changes and "style" not in changes:
            metadata = dataclasses.replace(metadata, style=style_entry(metadata))
        graph = onnx.load(path, load_external_data=False)
        onnx.helper.set_model_props(graph, metadata.to_entries())
        target.write_bytes(graph.SerializeToString())
        return target

    return copy
