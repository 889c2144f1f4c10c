"""Shares a run's videos and streams among processes, since one process's GIL cannot keep a large GPU busy.

A shard is a process with a copy of the model. It decodes, runs and tracks its sources in an ordinary `Pipeline`, and
the parent finishes the results. A frame's pixels stay in the shard until the parent asks for them or lets go of them.
"""
