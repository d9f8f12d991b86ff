"""One module for each family of models. Nothing outside this package tests a family's name.

docs/adding-models.md says how to add one.
"""
