"""The transformers back end, for the causal language models that Temper does not define itself. It is not exact."""
