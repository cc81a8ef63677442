"""From a database or nested records to predictions, with no features to write and no leaks."""

# Loading the public names on first use lets the command line start without PyTorch.
from relflow.version import VERSION
lazy from relflow import datasets
lazy from relflow.datatypes.base import BadValue, Datatype
lazy from relflow.datatypes.boolean import Boolean
lazy from relflow.datatypes.category import Category
lazy from relflow.datatypes.cluster import Cluster
lazy from relflow.datatypes.dateparts import DateParts
lazy from relflow.datatypes.enum import Enum
lazy from relflow.datatypes.hash import Hash
lazy from relflow.datatypes.number import Number
lazy from relflow.datatypes.quantile import Quantile
lazy from relflow.datatypes.scaling import Jitter
lazy from relflow.datatypes.set import Set
lazy from relflow.datatypes.text import Text
lazy from relflow.datatypes.time import Time
lazy from relflow.datatypes.vector import Vector
lazy from relflow.errors import DataError, LimitError, ModelFileError, SchemaError, UnknownIdError
lazy from relflow.integrations.sklearn import Classifier, Regressor
lazy from relflow.io.datamodules import (
    ArrowDataModule,
    CustomDataModule,
    DuckDBDataModule,
    PolarsDataModule,
    SyntheticDataModule,
)
lazy from relflow.io.processors import postprocess, preprocess
lazy from relflow.io.sources import as_table
lazy from relflow.io.streams import source
lazy from relflow.io.writer import Writer
lazy from relflow.model import Model, Schema
lazy from relflow.pipeline.databases.database import Database, Table
lazy from relflow.pipeline.pipeline import Pipeline
lazy from relflow.pipeline.task import Task
lazy from relflow.schema import presets
lazy from relflow.schema.address import Address
lazy from relflow.schema.masks import Mask, Stage, ValueState
lazy from relflow.schema.nodes import Attention, Branch, Mean
lazy from relflow.schema.predicates import predicate, where
lazy from relflow.schema_inference.infer import Inference, fit, infer
lazy from relflow.serving.deployment import Deployment
lazy from relflow.tables import Related, nest, snapshots, split

__version__ = VERSION
__all__ = [
    "Address",
    "ArrowDataModule",
    "Attention",
    "BadValue",
    "Boolean",
    "Branch",
    "Category",
    "Classifier",
    "Cluster",
    "CustomDataModule",
    "DataError",
    "Database",
    "Datatype",
    "DateParts",
    "Deployment",
    "DuckDBDataModule",
    "Enum",
    "Hash",
    "Inference",
    "Jitter",
    "LimitError",
    "Mask",
    "Mean",
    "Model",
    "ModelFileError",
    "Number",
    "Pipeline",
    "PolarsDataModule",
    "Quantile",
    "Regressor",
    "Related",
    "Schema",
    "SchemaError",
    "Set",
    "Stage",
    "SyntheticDataModule",
    "Table",
    "Task",
    "Text",
    "Time",
    "UnknownIdError",
    "ValueState",
    "Vector",
    "Writer",
    "as_table",
    "datasets",
    "fit",
    "infer",
    "nest",
    "postprocess",
    "predicate",
    "preprocess",
    "presets",
    "snapshots",
    "source",
    "split",
    "where",
]
