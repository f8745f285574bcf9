"""Two tables, or any two distributions, under any cost: what `fit` trains."""
