"""Generates the CPU kernels as LLVM IR. The functions here run once, at compile time, and write the code.

    batch.py        threads; which rows and columns each one computes
    groups.py       the same for a grouped product
      rows.py         packs rows of the lhs, in the multiplicand's type
      global_.py      the K loop
        readers.py      brings a stage of the weight's codes into words, one column in each lane
        factors.py      and its scales and zeros into floats
        stage.py        decodes a word into multiplicands
        tile.py         multiplies and adds; the table of instruction sets
      vecmat.py       the K loop for one row, which needs no stage
      epilogue.py     alpha, bias, activation, residual, and the write
    encode.py       a kernel of its own, which quantizes activations

Wherever a scale is applied, a vector lane is an output column, so scales load as they are stored.
They may import `cpu.config` and `call`.
"""
