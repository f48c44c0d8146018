"""The data file, the graphs, the layouts, and publishing."""
