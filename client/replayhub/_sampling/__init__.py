"""From the options of `sample`, `batches` and `epoch` to requests, and on to batches."""
