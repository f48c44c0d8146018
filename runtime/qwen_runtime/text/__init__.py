"""Prompts to token ids, and token ids to replies."""
