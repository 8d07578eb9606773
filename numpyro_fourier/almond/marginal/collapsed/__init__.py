"""Large crossed effects: the largest factor by quadrature, and the rest by importance sampling."""
