"""Cores, memory and files: all that differs between operating systems."""
