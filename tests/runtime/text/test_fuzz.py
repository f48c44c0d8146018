"""What we parse ourselves gives a result or an InputError, whatever it is fed."""

from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from qwen_runtime import InputError
from qwen_runtime.format.modelfile import read_metadata
from qwen_runtime.text import schema as schemas
from qwen_runtime.text.calls import JsonCalls, XmlCalls
from qwen_runtime.text.messages import check_messages
from qwen_runtime.text.parser import ReplyParser

WORDS = (
    "$ref $defs # #/$defs/a #/properties/a #/0 a type properties required items anyOf allOf enum const string object"
)
WORDS += " role assistant content text tool_calls function name arguments"
words = st.sampled_from(WORDS.split())
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=4),
    max_leaves=12,
)
objects = st.dictionaries(words, values, max_size=4)


@settings(max_examples=300)
@given(objects, values, st.booleans())
def test_schemas(schema, inner, strict):
    schema = {"properties": {"a": inner}} | schema
    assert schemas.loosened(schema, schema).keys() <= {
        "type",
        "enum",
        "properties",
        "required",
        "additionalProperties",
        "items",
    }
    for style in (JsonCalls(), XmlCalls()):
        with suppress(InputError):
            assert style.rules("f", "f", schema, strict)[0].startswith("f: ")
    [call] = XmlCalls().read("<function=f><parameter=a>1</parameter></function>", {"f": schema})
    assert call.arguments["a"] in (1, "1")


@given(objects)
def test_messages(fields):
    with suppress(InputError):
        assert isinstance(check_messages([{"role": "assistant"} | fields])[0]["content"], str)


@given(st.text('<>/="{}[]:\\\n ' + "amef1", max_size=40), st.sampled_from([JsonCalls(), XmlCalls()]))
def test_calls(noise, style):
    for start in ('{"name": "f", "arguments": ', "<function=f><parameter="):
        text = f"<tool_call>{start}{noise}</tool_call>"
        assert "".join(part.text for part in ReplyParser(style, {"f": {}}).push(text, last=True)) == text


def test_metadata(tiny, tmp_path):
    whole, path = tiny.read_bytes(), tmp_path / "out.onnx"
    places = [index for index in range(len(whole)) if whole.startswith(b"qwen_onnx.", index)]

    @settings(max_examples=400)
    @given(
        st.sampled_from([4, *places]), st.integers(-4, 40), st.binary(max_size=3) | st.just(b"[" * 9999), st.booleans()
    )
    def check(place, shift, noise, cut):
        at = place + shift
        path.write_bytes(whole[:at] + noise + (b"" if cut else whole[at + len(noise) :]))
        with suppress(InputError):
            metadata = read_metadata(path)
            assert all(
                type(size) is int and size > 0 for size in (metadata.layers, metadata.kv_heads, metadata.head_dim)
            )
            assert isinstance(metadata.stop_ids, list)

    check()
