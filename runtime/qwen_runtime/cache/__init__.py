"""What is kept of each sequence, where, and for how long. Touches no session and no tensors."""
