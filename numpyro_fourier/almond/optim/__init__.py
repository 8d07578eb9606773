"""Moving the params, and judging where they end."""
