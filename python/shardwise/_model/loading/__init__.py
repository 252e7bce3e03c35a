"""`weights=`: fills a model from safetensors files, of which each rank reads only its part."""
