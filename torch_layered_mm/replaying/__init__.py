"""Records the operators of a module's call, and replays them in one native call, as a CUDA graph does on a GPU.

replayer    decides, for each call, between a tape, a recording and the module's own Python
watch       notices any change to the module; `arguments` tells one kind of call from another
recording   the operators of one call, as `steps`, which `simplifying` then makes fewer
lowering    a step's kernels, from `kernels/`. Each is optional: PyTorch runs a step that has none
tape        lays out the memory, and runs
"""
