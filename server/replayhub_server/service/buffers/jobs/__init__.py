"""The long work on a buffer: snapshots, compaction, and changes of capacity and fields."""
