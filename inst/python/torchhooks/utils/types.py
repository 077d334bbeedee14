"""Names for the kinds of argument that many functions take.

Those that are `Any` stand for a family that includes the types of optional packages.
"""

import os
from typing import Any, TypeAlias

Model: TypeAlias = Any  # a module, a fastai Learner or a Runner
Input: TypeAlias = Any  # arrays, a data frame, a data loader, texts, pictures or sounds
ArrayLike: TypeAlias = Any  # a tensor, a NumPy array, or numbers in lists
Nested: TypeAlias = Any  # tensors in any nest of tuples, lists, dictionaries and data classes
Element: TypeAlias = Any  # a position or a key in a nested value, or a sequence of those
FilePath: TypeAlias = str | os.PathLike[str]
