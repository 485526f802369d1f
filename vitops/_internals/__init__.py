"""The private names of other libraries that we lean on: one module for each library, and none used elsewhere.

We cap no library's version, so any of them may go. That must cost only the feature that needs it.
"""
