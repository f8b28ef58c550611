"""Code that runs on every release as well as on today's, so it uses only the first release's names.

The tests start these programs in processes of their own, with the ReplayHub that they choose.
"""
