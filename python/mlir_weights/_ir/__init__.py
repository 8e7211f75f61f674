"""The resource index, the weight metadata and the rewriter of a module."""
