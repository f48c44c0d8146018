"""The operators whose eager, portable, fused and native forms differ."""
