"""Exact rounding, by a search among all the values of a format. Independent of the kernels."""

from fractions import Fraction

import numpy as np

# The bits of the exponent and of the mantissa.
FORMATS = {"bf16": (8, 7), "f16": (5, 10)}


def enumerate_values(name):
    """The value of each encoding from zero up. Infinity is given as the next power of two."""
    exponent_bits, mantissa_bits = FORMATS[name]
    bias, one = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    exponent, mantissa = np.divmod(np.arange((2**exponent_bits - 1) * one + 1), one)
    significand = np.where(exponent, one + mantissa, mantissa).astype(np.float64)
    return np.ldexp(significand, np.maximum(exponent, 1) - bias - mantissa_bits)


def compute_midpoints(name):
    table = enumerate_values(name)
    return (table[:-1] + table[1:]) / 2  # A double holds these exactly.


def decode_bits(bits, name):
    table = enumerate_values(name)
    values = np.concatenate([table[:-1], [np.inf], np.full(0x8000 - len(table), np.nan)])
    return np.copysign(values[bits & 0x7FFF], np.where(bits >> 15, -1.0, 1.0))


def round_to_bits(values, name):
    """The bits nearest to each double, and the even ones on a tie."""
    ties = compute_midpoints(name)
    below = np.searchsorted(ties, np.abs(values))
    is_tie = ties[np.minimum(below, len(ties) - 1)] == np.abs(values)
    return (below + (is_tie & below) | np.signbit(values) << 15).astype(np.uint16)


def round_integer(value, name):
    table = enumerate_values(name)
    near = int(round_to_bits(np.float64([abs(value)]), name)[0])
    candidates = range(max(near - 1, 0), min(near + 2, len(table)))
    best = min(candidates, key=lambda i: (abs(Fraction(table[i]) - abs(value)), i % 2))
    return best | (value < 0) << 15


def count_mismatches(bits, values, name):
    """How many of `bits` are not `values` rounded. A NaN must stay a NaN of its sign."""
    is_nan = (bits & 0x7FFF >= len(enumerate_values(name))) & (bits >> 15 == np.signbit(values))
    return int(np.sum(~np.where(np.isnan(values), is_nan, bits == round_to_bits(values, name))))
