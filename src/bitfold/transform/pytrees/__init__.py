"""Takes a model apart into its arrays and its static structure."""
