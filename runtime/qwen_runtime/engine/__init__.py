"""The generation loop, and what it does for each request."""
