"""The families that Temper defines. Each has a file here, named for its `model_type`, with a `FAMILY` in it."""
