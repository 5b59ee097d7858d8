"""Choose each operation's tiles and grids, and fill in its kernels' jobs.

A ``prepare_`` function does what the form of a call and the GPU decide. The function
that it returns does the rest for each call, in new structs, so threads can share it.
"""
