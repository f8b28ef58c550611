"""Folders of .npz or HDF5 files."""
