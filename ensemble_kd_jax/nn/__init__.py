"""The Transformer, and the layers and operations that it is made of."""
