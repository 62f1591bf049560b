"""The paper's experiments: their studies, the results that are kept, and what those show."""
