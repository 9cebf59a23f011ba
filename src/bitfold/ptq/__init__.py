"""Post-training quantization: calibration, better rounding, and a choice of formats."""
