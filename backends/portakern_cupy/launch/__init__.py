"""Choose each operation's tiles and grids, and fill in its kernels' jobs.

A ``prepare_`` function does what the form of a call and the GPU decide. The function
that it returns does the rest, on stand-ins for a call's arrays and in new structs.
"""
