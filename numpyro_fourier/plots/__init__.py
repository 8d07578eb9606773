"""Pictures of fits. Matplotlib is imported only when one is drawn."""
