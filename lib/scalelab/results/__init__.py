"""The file format, tables, intervals and findings. Imports no torch."""
