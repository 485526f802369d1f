"""`split`: a tower runs in independent pieces, in turn or across the ranks of a process group."""
