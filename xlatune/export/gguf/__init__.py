"""A GGUF file for llama.cpp, and a Modelfile for Ollama."""

# Bits a weight, to plan for disk space. q4_k_m keeps some tensors in more bits, and many in a small model.
BITS = {"q8_0": 8.5, "f16": 16, "bf16": 16, "q4_k_m": 6.5}
