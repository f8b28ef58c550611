"""Zarr buffers, as diffusion policy and UMI write them."""
