"""Readers that convert annotation files to records. They know nothing about the clips that the records refer to."""
