"""The operators whose eager, portable and fused forms differ."""
