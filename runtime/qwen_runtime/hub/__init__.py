"""From what a user typed to an export on this machine. Only `remote` touches the network."""
