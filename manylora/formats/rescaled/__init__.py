"""Bases whose channels were rescaled, as by AWQ or SmoothQuant, and adapters that were trained before that.

Such a tool multiplies a linear's columns by some factors, and divides whatever makes its input by them. The base then
computes the same. An adapter trained on the original reads inputs of another size, and is wrong.
"""
