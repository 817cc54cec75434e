"""Training of the fusion network. See docs/model-card.md."""
