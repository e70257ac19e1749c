"""Hugging Face transformers. The public names are in `mhc_array.transformers`."""
