"""Which runs to train next, and how far.

A strategy is a generator. It yields the step at which each of some trials should pause, and is sent
what they had shown by then. It knows nothing else, so replaying it over saved runs resumes it.
"""
