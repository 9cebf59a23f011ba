"""Text generation: prefill, decoding and sampling."""
