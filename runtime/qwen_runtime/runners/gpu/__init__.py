"""A paged step on a GPU, through CUDA or WebGPU."""
