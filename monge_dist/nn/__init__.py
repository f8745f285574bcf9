"""Maps, potentials, and the frozen encoders and decoders."""
