"""The engine processes of `detect`, since one process's GIL cannot keep a large GPU busy.

Each has a copy of the model, and decodes, runs and tracks its sources in an ordinary `Pipeline`. The parent gives the
results to the outputs. A frame's pixels stay in its engine until the parent asks for them or lets go of them.
"""
