"""Limits that bound the time and memory that a corrupt file can cost."""

# safetensors' own limit, which serves for an index and for the names of other formats too.
MAX_HEADER_BYTES = 100_000_000
# The tensors of a GGUF or IRPA file; the tensors and containers of a torch file.
MAX_ENTRIES = 1_000_000
