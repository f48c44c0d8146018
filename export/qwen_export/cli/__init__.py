"""The commands that need torch."""

from qwen_export.cli.export import main

__all__ = ["main"]
