"""The file's contract and its reader. Standard library only."""
