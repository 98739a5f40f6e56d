"""The self-check: kernels that have never run on a kind of GPU prove themselves before use.

verdicts   decides when to check, starts a process for that, and remembers its verdict
compare    is that process, which compares the new kernels with sm80's
cases      holds the problems that it gives each feature
"""
