"""This folder goes on a trainer's PYTHONPATH, so it must hold nothing but `sitecustomize`."""
