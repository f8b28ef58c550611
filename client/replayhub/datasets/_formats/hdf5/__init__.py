"""HDF5 files: flat, with a group for each episode, and as d3rlpy and Tianshou write them."""
