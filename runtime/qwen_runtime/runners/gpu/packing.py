"""From spans to the inputs of a GPU's step."""

from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qwen_runtime.cache.base import Place
from qwen_runtime.format import contract, gpu
from qwen_runtime.format.contract import Metadata
from qwen_runtime.runners.base import Kind, Span
from qwen_runtime.runners.gpu.providers import Provider
from qwen_runtime.runners.gpu.store import GpuStore
from qwen_runtime.runners.sight import sight_feeds

Feeds = dict[str, NDArray[Any]]

_LEAST_REACH = 512  # tokens, of a captured step


class Packer:
    """Steps that only decode come in a few shapes, so that each can be captured once and replayed."""

    def __init__(self, metadata: Metadata, provider: Provider, store: GpuStore) -> None:
        self._settings, self._store = gpu.Settings(**metadata.gpu_settings), store
        self._longest = provider.longest_span
        self._least_tokens = provider.least_tokens_with_zeros if self._settings.experts_have_zeros else 1
        self._captures = provider.captures_experts or not self._settings.experts
        self._frequencies = np.array(self._settings.frequencies, np.float32)
        self._is_turned = np.repeat([1, 0], [self._settings.heads + metadata.kv_heads, metadata.kv_heads])
        self._filler = Span(Kind.DECODE, Place(0, [store.spare_page], (0, store.spare_state)), [0], 1)

    def may_capture(self, spans: list[Span]) -> bool:
        return self._captures and all(len(span.tokens) == span.rows == 1 for span in spans)

    def feeds(self, spans: list[Span]) -> Feeds:
        """The rows of these spans come first in the output."""
        width = max(self._store.pages_for(span.place.start + len(span.tokens)) for span in spans)
        tokens = sum(len(span.tokens) for span in spans)
        wanted = max(tokens, self._least_tokens)
        if self.may_capture(spans):
            wanted, width = _bucket(wanted), _bucket(max(width, self._store.pages_for(_LEAST_REACH)))
        spans = spans + [self._filler] * (wanted - tokens)
        starts = [0, *accumulate(len(span.tokens) for span in spans)]
        kept = [row for span, end in zip(spans, starts[1:], strict=True) for row in range(end - span.rows, end)]
        feeds: Feeds = {
            contract.INPUT_IDS: np.array([token for span in spans for token in span.tokens], np.int32),
            gpu.KEPT_ROWS: np.array(
                kept + [0] * (self._least_tokens - len(kept)), np.int32
            ),  # the last layer has only these
        }
        if self._store.state_count:
            read, written = np.array([span.place.states for span in spans]).T
            feeds[gpu.SEQUENCE_STARTS], feeds[gpu.READ_STATES] = np.array(starts, np.int32), read.astype(np.int32)
            feeds[gpu.WRITTEN_STATES] = written.astype(np.int64)[:, None]
        return feeds | self._attention(spans, width) | self._positions_and_images(spans)

    def _attention(self, spans: list[Span], width: int) -> Feeds:
        """The pieces of a span that is cut see each other, since all keys are written before any is read."""
        pieces = [(span, done) for span in spans for done in range(0, len(span.tokens), self._longest)]
        lengths = [min(self._longest, len(span.tokens) - done) for span, done in pieces]
        table = np.full((len(pieces), width), self._store.spare_page, np.int32)
        for row, (span, _) in zip(table, pieces, strict=True):
            row[: len(span.place.pages)] = span.place.pages[:width]
        return {
            gpu.SPAN_STARTS: np.array([0, *accumulate(lengths)], np.int32),
            gpu.PAST_LENGTHS: np.array([span.place.start + done for span, done in pieces], np.int32),
            contract.PAGE_TABLE: table,
            gpu.LONGEST_SPAN: np.zeros(max(lengths), np.int32),
            gpu.REACH: np.zeros(width * self._store.page_tokens, np.int32),
        }

    def _positions_and_images(self, spans: list[Span]) -> Feeds:
        """The angles are worked out here, since a shader's cosine may be far off beyond its first turn."""
        settings, counts = self._settings, [len(span.tokens) for span in spans]
        positions = np.concatenate([span.place.start + np.arange(len(span.tokens)) for span in spans])[:, None]
        seen = sight_feeds([span.sight for span in spans], counts)
        if seen:
            positions = (positions + seen[contract.POSITION_OFFSETS])[:, settings.axes]
        angles, unturned = positions.astype(np.float32) * self._frequencies, np.zeros_like(self._frequencies)
        feeds: Feeds = {
            gpu.COS: np.vstack([unturned + 1, np.cos(angles) * settings.amplitude]),
            gpu.SIN: np.vstack([unturned, np.sin(angles) * settings.amplitude]),
            gpu.ROPE_ROWS: np.outer(np.arange(1, len(angles) + 1), self._is_turned).astype(np.int64).reshape(-1, 1),
        }
        if settings.image_width:
            rows, is_text = np.zeros((len(angles), settings.image_width), np.float32), np.ones(len(angles), np.float32)
            if contract.IMAGE_ROWS in seen:
                rows[seen[contract.IMAGE_PLACES]], is_text[seen[contract.IMAGE_PLACES]] = seen[contract.IMAGE_ROWS], 0
            feeds |= {contract.IMAGE_ROWS: rows, gpu.IS_TEXT: is_text[:, None]}
        return feeds


def _bucket(count: int) -> int:
    """The next power of two."""
    return 1 << (count - 1).bit_length()
