"""Text, vocabularies, tokenized corpora and batches. Nothing here imports JAX."""
