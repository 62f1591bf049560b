"""The scripts behind every measured figure."""
