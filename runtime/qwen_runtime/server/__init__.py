"""The server: a folder or file for each protocol, over one core. Needs the `serve` extra."""
