"""The name by which the recipes preload the engines."""
