"""One layer of native attention over shuffled pages, and the same in torch."""

from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F

from operators import WeightFile, run
from qwen_export.model import rope
from qwen_runtime.runners.native.store import page_bytes


class Layer:
    """The second of two, in a pool that starts out full of NaN."""

    def __init__(self, lengths, heads=4, kv_heads=2, size=16, window=0, normed=False, cache_type="fp32", turned=None):
        """With `turned`, RoPE takes that many channels and the output is gated, as in a hybrid."""
        self.heads, self.kv_heads, self.size, self.window, self.cache_type = heads, kv_heads, size, window, cache_type
        self.frequencies = rope.Rope(1e6).frequencies(turned or size)
        self.gates = heads if turned else 0
        self.gains = list(1 + 0.2 * torch.randn(2, size)) if normed else [None, None]
        self.qkv = [torch.randn(length, heads + 2 * kv_heads + self.gates, size) for length in lengths]
        counts = [-(-length // 32) for length in lengths]
        self.first_pages = np.cumsum([0, *counts]).tolist()
        self.table = torch.randperm(sum(counts), dtype=torch.int32)
        shape = SimpleNamespace(attention_layers=[0, 1], kv_heads=kv_heads, head_dim=size)
        self.pool = np.full((sum(counts), page_bytes(shape, cache_type)), 0xFF, np.uint8)

    def arguments(self, parts):
        """The file, inputs and attributes for these (sequence, start, end)."""
        file = WeightFile()
        qkv = torch.cat([self.qkv[sequence][start:end].flatten(1) for sequence, start, end in parts])
        cos, sin = rope.tables(torch.cat([torch.arange(start, end) for _, start, end in parts]), self.frequencies, 1)
        spans = np.array([(start, end - start, 0, self.first_pages[number]) for number, start, end in parts], np.int32)
        attributes = {"heads": self.heads, "kv_heads": self.kv_heads, "layer": 1, "layers": 2, "window": self.window}
        attributes |= {"q_norm": file.add(self.gains[0]), "k_norm": file.add(self.gains[1]), "epsilon": 1e-6}
        attributes |= {"frequencies": self.frequencies.tolist(), "head_dim": self.size, "gated": int(self.gates > 0)}
        return file, [qkv, cos, sin, spans, self.table, self.pool], attributes

    def attend(self, steps, **settings):
        """Each sequence's outputs, when each step feeds these parts."""
        outputs = [[] for _ in self.qkv]
        self.pool.fill(0xFF)
        for parts in steps:
            [rows] = run("PagedAttention", *self.arguments(parts), cache_type=self.cache_type, **settings)
            for (sequence, _, _), own in zip(parts, rows.split([end - start for _, start, end in parts]), strict=True):
                outputs[sequence].append(own)
        assert (self.pool[:, : self.pool.shape[1] // 2] == 0xFF).all()  # the other layer's
        return torch.cat([part for parts in outputs for part in parts])

    def in_torch(self, rounded=lambda cached: cached):
        return torch.cat([self._one_in_torch(qkv, rounded) for qkv in self.qkv])

    def _one_in_torch(self, qkv, rounded):
        q, k, v, gates = qkv.transpose(0, 1).split([self.heads, self.kv_heads, self.kv_heads, self.gates])
        if self.gains[0] is not None:
            q, k = F.rms_norm(q, [self.size], self.gains[0], 1e-6), F.rms_norm(k, [self.size], self.gains[1], 1e-6)
        positions = torch.arange(len(qkv))
        q, k = (rope.rotate(part, *rope.tables(positions, self.frequencies, 1)) for part in (q, k))
        k, v = rounded(k), rounded(v)
        distance = positions.unsqueeze(1) - positions
        visible = (distance >= 0) & (distance < (self.window or len(qkv)))
        attended = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), visible, enable_gqa=True)
        attended = attended * gates.sigmoid() if self.gates else attended
        return attended.transpose(0, 1).flatten(1).float()
