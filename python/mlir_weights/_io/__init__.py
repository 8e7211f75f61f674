"""Mapped files and atomic writes."""
