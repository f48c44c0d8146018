"""What is kept of each sequence, where, and for how long. It reaches memory only through a store."""
