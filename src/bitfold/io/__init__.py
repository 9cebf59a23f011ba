"""Files: named tensors, whole models, exported programs, and atomic writes."""
