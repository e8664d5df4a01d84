"""Translation metrics, and checks of system outputs."""
