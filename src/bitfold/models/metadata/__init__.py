"""The small files of a model folder: their names, and checked reads of their settings."""
