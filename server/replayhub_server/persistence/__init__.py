"""The data folder: snapshots, journals and serial numbers. These calls block."""
