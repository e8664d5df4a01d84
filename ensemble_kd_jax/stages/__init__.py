"""The concrete stages that recipes are built from. They import JAX only when they run."""
