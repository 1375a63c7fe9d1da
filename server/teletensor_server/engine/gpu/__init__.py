"""Makes ops on a GPU give what they give on a CPU.

devices    sets the GPUs up, and copies values to and from them
placing    says which ops have a kernel that can run on a GPU
rewriting  changes a function so that all of it can run, on the GPU or beside it
checks     adds the errors, and the order of writes, that a GPU's kernels leave out
"""
