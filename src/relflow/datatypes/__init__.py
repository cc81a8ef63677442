"""The datatypes: how each type of value is read, embedded and predicted."""

from relflow.schema.nodes import BUILT_IN_TYPES
lazy from relflow.datatypes.boolean import Boolean
lazy from relflow.datatypes.category import Category
lazy from relflow.datatypes.cluster import Cluster
lazy from relflow.datatypes.dateparts import DateParts
lazy from relflow.datatypes.enum import Enum
lazy from relflow.datatypes.hash import Hash
lazy from relflow.datatypes.number import Number
lazy from relflow.datatypes.quantile import Quantile
lazy from relflow.datatypes.set import Set
lazy from relflow.datatypes.text import Text
lazy from relflow.datatypes.time import Time
lazy from relflow.datatypes.vector import Vector

# The lambdas defer each import until a model file or a YAML schema names the type.
BUILT_IN_TYPES.update(
    boolean=lambda: Boolean,
    category=lambda: Category,
    cluster=lambda: Cluster,
    dateparts=lambda: DateParts,
    enum=lambda: Enum,
    hash=lambda: Hash,
    number=lambda: Number,
    quantile=lambda: Quantile,
    set=lambda: Set,
    text=lambda: Text,
    time=lambda: Time,
    vector=lambda: Vector,
)
