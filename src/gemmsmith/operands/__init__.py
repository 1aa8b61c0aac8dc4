"""What users hand over: each library's arrays, and `Packed`, `Quantized` and `Planar`."""
