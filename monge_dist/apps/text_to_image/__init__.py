"""Captions to CLIP image embeddings, without pairs, under the cosine cost."""
