"""What differs between two dumps, by effect. What only one side says is never compared.

`comparison` finds what changed, `causes` groups the changes by why, and `thresholds` says which
of them fail. `activations` has what is particular to the arrays of the step.
"""

from shardctl.diffing.changes import Change, Diff
from shardctl.diffing.comparison import compare
from shardctl.diffing.thresholds import FailOn, fails

__all__ = ["Change", "Diff", "FailOn", "compare", "fails"]
