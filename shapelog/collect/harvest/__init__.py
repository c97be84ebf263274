"""Planning runs, running each in a worker, and storing what they record.

Workers import this file before they load the stand-in runtime, so it imports nothing.
"""
