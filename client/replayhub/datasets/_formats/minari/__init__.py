"""Minari sets, in their HDF5, Arrow and Parquet forms."""
