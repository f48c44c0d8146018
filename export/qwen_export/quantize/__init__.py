"""From float matrices to 8 and 4 bits."""
